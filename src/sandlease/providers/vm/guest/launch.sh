# Becomes the command: launch.sh MARK HOME CWD PATH COUNT NAME=VALUE... PROGRAM ARGUMENT...
printf "$1 %d 0\n" $$
home=$2 search=$4: count=$5 variables=
fail() {
    printf '%s\n' "$2" >&2
    exit "$1"
}
cd -P "$3" 2>/dev/null || fail 126 "can't enter the working directory $3"
shift 5
while [ $((count -= 1)) -ge 0 ]; do
    eval "variable$count=\$1"
    variables="$variables \"\$variable$count\""
    shift
done

# Given a bare name, BusyBox would run its own utility and not the image's.
program=$1 found=
shift
case $program in
*/*) found=$program ;;
*)
    while [ "$search" ]; do
        folder=${search%%:*} search=${search#*:}
        [ -f "${folder:=.}/$program" ] && found=$folder/$program && [ -x "$found" ] && break
    done
    [ "$found" ] || fail 127 "$program: no such program in the sandbox's PATH"
    ;;
esac
# env would take such a path for one more variable.
case $found in *=*) set -- nsenter -F -- "$found" "$@" && found=/dev/.sandlease/busybox ;; esac
eval "exec env -i HOME=\"\$home\" $variables \"\$found\" \"\$@\""
