"""The system calls of a sandbox that can write to the host.

A container's root is the host's root, so it could leave a setuid-root program in a writable mount.
The engine takes one profile and can't add to its own, hence a whole allow-list, in which no call
can set the setuid or the setgid bit.
"""

import json

_ALLOWED = """
accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
sendmmsg sendmsg sendto setsockopt shutdown socketpair

access faccessat faccessat2 chdir fchdir getcwd getdents getdents64 fstat fstatfs lstat newfstatat
stat statfs statx readlink readlinkat chown fchown fchownat lchown umask futimesat utime utimensat
utimes link linkat symlink symlinkat mkdir mkdirat rmdir rename renameat renameat2 unlink unlinkat
fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr lremovexattr
lsetxattr removexattr setxattr

close close_range dup dup2 dup3 fcntl flock ioctl lseek pipe pipe2 pread64 preadv preadv2 pwrite64
pwritev pwritev2 read readv write writev copy_file_range sendfile splice tee vmsplice fadvise64
fallocate readahead ftruncate truncate fdatasync fsync sync sync_file_range syncfs io_cancel
io_destroy io_getevents io_pgetevents io_setup io_submit

epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 poll ppoll
pselect6 select inotify_add_watch inotify_init inotify_init1 inotify_rm_watch signalfd signalfd4

brk madvise membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect mremap msync munlock
munlockall munmap pkey_alloc pkey_free pkey_mprotect

arch_prctl execve execveat exit exit_group fork vfork wait4 waitid futex futex_waitv get_robust_list
set_robust_list set_tid_address rseq prctl seccomp ptrace process_vm_readv process_vm_writev
pidfd_open pidfd_send_signal landlock_add_rule landlock_create_ruleset landlock_restrict_self

capget capset getegid geteuid getgid getgroups getpgid getpgrp getpid getppid getresgid getresuid
getsid gettid getuid setfsgid setfsuid setgid setgroups setpgid setregid setresgid setresuid
setreuid setsid setuid getrlimit prlimit64 setrlimit getrusage getpriority setpriority ioprio_get
ioprio_set getcpu getrandom sysinfo uname sched_get_priority_max sched_get_priority_min
sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield

kill tgkill tkill pause restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack

alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday nanosleep setitimer time
times timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create
timerfd_gettime timerfd_settime

mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd
semctl semget semop semtimedop shmat shmctl shmdt shmget
"""

# Where each call that sets a mode has it among its arguments. openat2 hides it, and isn't allowed.
_MODE_AT = {
    "chmod": 1,
    "fchmod": 1,
    "fchmodat": 2,
    "fchmodat2": 2,
    "creat": 1,
    "open": 2,
    "openat": 3,
    "mknod": 1,
    "mknodat": 2,
}
_FLAGS_AT = {"open": 1, "openat": 2}
_SETUID, _SETGID = 0o4000, 0o2000
_CREATING = 0o100 | 0o20000000  # O_CREAT and O_TMPFILE. Without them, the mode may be garbage.
_NEW_NAMESPACES = 0x7E020000
_SOCKET_FAMILIES = (1, 2, 10, 16)  # Unix, IPv4, IPv6, netlink
_EPERM, _ENOSYS = 1, 38


def profile_without_setuid() -> str:
    rules = [
        {"names": _ALLOWED.split(), "action": "SCMP_ACT_ALLOW"},
        # Older engines ignore the default errno, and programs fall back only on this one.
        {"names": ["clone3", "openat2"], "action": "SCMP_ACT_ERRNO", "errnoRet": _ENOSYS},
        _when("clone", 0, _NEW_NAMESPACES, 0),
        *(_when("socket", 0, 0xFFFFFFFF, family) for family in _SOCKET_FAMILIES),
        *(_when(call, index, _CREATING, 0) for call, index in _FLAGS_AT.items()),
        *(_when(call, index, _SETUID | _SETGID, 0) for call, index in _MODE_AT.items()),
        *(
            _when(call, index, bit, bit) | {"action": "SCMP_ACT_ERRNO", "errnoRet": _EPERM}
            for call, index in _MODE_AT.items()
            for bit in (_SETUID, _SETGID)
            if call not in _FLAGS_AT
        ),
    ]
    return json.dumps(
        {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": _ENOSYS, "syscalls": rules}
    )


def _when(call: str, index: int, mask: int, value: int) -> dict[str, object]:
    condition = {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
    return {"names": [call], "action": "SCMP_ACT_ALLOW", "args": [condition]}
