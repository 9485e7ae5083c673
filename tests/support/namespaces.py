"""Gives an engine namespaces and a cgroup parent of its own, and leaves nothing of them behind.

Run as a script, this file is the keeper: it holds the namespaces until its stdin closes, which
happens however the tests end.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
_CLONE_FLAGS = {"net": 0x40000000, "pid": 0x20000000}

# Engines use fixed paths in these folders, whatever their flags say.
_FURNISH = """
ip link set lo up
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
for place in /var/lib /var/log; do
    mkdir -p "$1$place"
    mount --bind "$1$place" $place
done
for place in /etc /opt; do
    mkdir -p /run/overlays$place/upper /run/overlays$place/work
    mount -t overlay overlay $place \
        -o lowerdir=$place,upperdir=/run/overlays$place/upper,workdir=/run/overlays$place/work
done
umount /etc/resolv.conf 2>/dev/null || true
rm -f /etc/resolv.conf
echo 'nameserver 127.0.0.1' >/etc/resolv.conf
mount --make-rshared /
"""


class Namespaces:
    """Network, mount, pid and host name namespaces around an idle init. Needs root.

    With no `folder` for logs and state, it gets a short temporary one that goes with it.
    """

    def __init__(self, folder=None):
        self.folder = Path(folder or f"{tempfile.gettempdir()}/engine-{secrets.token_hex(4)}")
        self._temporary = [] if folder else [self.folder]
        self.cgroup = f"/sandlease-test-{secrets.token_hex(4)}"
        self._daemons = []

    def __enter__(self):
        from tests.support.requirements import require_programs, require_root

        require_root()
        require_programs("unshare", "nsenter", "catatonit", "ip")
        self.folder.mkdir(parents=True, exist_ok=not self._temporary)
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", __file__, self.cgroup, *self._temporary],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            self.pid = int(self._keeper.stdout.readline())
            self.sh(_FURNISH, self.folder / "private")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        # A line, because a forked child of the tests may still hold the pipe.
        self._keeper.communicate(b"\n")
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        assert self._keeper.returncode == 0, f"the cgroups under {self.cgroup} weren't removed"

    def command(self, *argv):
        return ["nsenter", "-t", str(self.pid), "-n", "-m", "-p", "-u", "--", *map(str, argv)]

    def run(self, *argv, **options):
        done = subprocess.run(self.command(*argv), capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{argv} exited with {done.returncode}: {done.stderr}"
        return done.stdout

    def sh(self, script, *arguments):
        return self.run("sh", "-ec", script, "sh", *arguments)

    def start(self, name, *argv, env=None):
        """Start a daemon, which ends with the namespaces."""
        with open(self.folder / f"{name}.log", "ab") as log:
            daemon = subprocess.Popen(
                self.command(*argv),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,  # for its own share of the CPU
            )
        self._daemons.append(daemon)
        return daemon

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")[-4000:]

    def signal(self, daemon, number):
        """Signal what `start` started. Its own pid is that of nsenter, which passes nothing on."""
        os.kill(_child_of(daemon.pid), number)

    def network(self):
        """Put this thread on the private network. Sockets made meanwhile stay on it."""
        return joined(self.pid, "net")


@contextlib.contextmanager
def joined(pid, kind):
    """Put this thread in a process's "net" namespace, or its new children in the "pid" one."""

    def join(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_FLAGS[kind]):
            raise OSError(ctypes.get_errno(), "setns failed")

    with open(f"/proc/thread-self/ns/{kind}") as outer, open(f"/proc/{pid}/ns/{kind}") as inner:
        join(inner)
        try:
            yield
        finally:
            join(outer)


def _child_of(pid):
    import psutil

    (child,) = psutil.Process(pid).children()
    return child.pid


def _hierarchies():
    if (CGROUPS / "cgroup.controllers").exists():
        return [CGROUPS]
    return [path for path in CGROUPS.iterdir() if path.is_dir() and not path.is_symlink()]


def _make_cgroups(name):
    for hierarchy in _hierarchies():
        (hierarchy / name).mkdir()
        if hierarchy.name == "cpuset":
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (hierarchy / name / setting).write_text((hierarchy / setting).read_text())


def _remove_cgroups(name):
    """Return whether they are all gone. A frozen process dies only once it is thawed."""
    for state in (CGROUPS / "freezer" / name).rglob("freezer.state"):
        with contextlib.suppress(OSError):
            state.write_text("THAWED")
    for hierarchy in _hierarchies():
        for folder, _, _ in os.walk(hierarchy / name, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
    return not any((hierarchy / name).exists() for hierarchy in _hierarchies())


def _keep(name, temporary=None):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    options = "--net --mount --pid --uts --kill-child --mount-proc --propagation private"
    unshare = subprocess.Popen(
        ["unshare", *options.split(), "sh", "-c", "echo; exec catatonit -P"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )
    try:
        _make_cgroups(name)
        unshare.stdout.readline()
        print(_child_of(unshare.pid), flush=True)
        sys.stdin.readline()
    finally:
        unshare.kill()
        unshare.wait()
        deadline = time.monotonic() + 60
        while not _remove_cgroups(name):
            if time.monotonic() > deadline:
                sys.exit(1)
            time.sleep(0.05)
        if temporary:
            shutil.rmtree(temporary)


if __name__ == "__main__":
    _keep(sys.argv[1].lstrip("/"), *sys.argv[2:])
