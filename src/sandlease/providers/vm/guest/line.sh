# Joins the serial port $1 to an SSH server, for one host process after another.
#
# A port may still hold bytes of a client that was killed. So lines are echoed until the host,
# having seen its own come back, says "go".
serve() {
    # This blocks until a host connects. To a host whose server has died, it is a broken packet.
    printf '%063d\n' 0
    while read -r word; do
        echo "$word"
        [ "$word" = go ] && exec setsid hose -unix- /run/ssh --fd 6 sh -c '
            { dd bs=65536 <&6; kill -9 0; } &
            dd bs=65536 >&6; kill -9 0'
    done
}
until [ -S /run/ssh ]; do usleep 100000; done
while :; do (serve <>"$1" >&0); done 2>/dev/null
