# Commands that have nearly filled their memory lose their own code from the cache, again and again.
# The kernel counts that as progress and may never kill, so this does it in its place.
kill_the_largest() {
    most=0
    for command in */; do
        while read -r pid; do
            read -r _ pages _ <"/proc/$pid/statm" && [ "$pages" -gt $most ] &&
                most=$pages victim=$pid whose=${command%/}
        done <"$command/cgroup.procs"
    done
    [ $most -gt 0 ] && true >"/run/killed-$whose" && kill -9 "$victim"
}

exec 2>/dev/null
cd /sys/fs/cgroup/sandbox
earlier_hits=0 earlier_refaults=0
while :; do
    read -t 2 <>/run/born
    while read -r event hits; do [ "$event" = max ] && break; done <memory.events
    [ "$hits" = "$earlier_hits" ] && continue
    cache=0
    while read -r name count; do
        case $name in
        active_file | inactive_file) cache=$((cache + count)) ;;
        workingset_refault_file) refaults=$count ;;
        esac
    done <memory.stat
    read -r limit <memory.max
    least=$((limit / 8 < 2097152 ? limit / 8 : 2097152))
    if [ $cache -lt $least ] && [ $((refaults - earlier_refaults)) -gt 16 ]; then
        read -r used <memory.current
        [ $((limit - used)) -lt $least ] && kill_the_largest
    fi
    earlier_hits=$hits earlier_refaults=$refaults
done
