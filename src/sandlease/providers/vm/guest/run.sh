# Supervises one command, with the marks that `contract.shell.scripts` describes.
# It is sourced with $mark, $cgroup and $terminal set, and the arguments of enter.sh.

supervise() {
    mkdir "$cgroup" || exit
    (
        echo 0 >"$cgroup/cgroup.procs"
        exec nsenter -m/run/ns/mnt -p/run/ns/pid setsid ${terminal:+-c} \
            sh /dev/.sandlease/enter.sh "$mark" "$@" 2>&3 3>&- 4>&-
    )
    code=$?
    [ -e /run/ns/mnt ] || sleep 60 # the VM is powering off, and that is no exit code
    while read -r event kills; do [ "$event" = oom_kill ] && break; done <"$cgroup/memory.events"
    [ -e "/run/killed-${cgroup##*/}" ] && kills=1 # by thrashing.sh
    printf "$mark %d %d\n" $code $kills
    [ "$terminal" ] || printf "$mark %d %d\n" $code $kills >&3
}

# Once the host hangs up, the second cat keeps background jobs from blocking or dying of SIGPIPE.
relay() { cat || exec cat >/dev/null; }

exec 4>&2 2>/dev/null
if [ "$terminal" ]; then
    supervise "$@" 3>&4
else
    { { supervise "$@" 3>&1 >&5 5>&- | relay >&4 5>&-; } 5>&1; } | relay 4>&-
fi
exec rmdir "$cgroup"
