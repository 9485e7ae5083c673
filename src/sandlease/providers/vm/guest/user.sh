# Looks up "user" or "user:group" in the image, as Docker does. Sets $uid, $gid and $home, and
# $login if the user's supplementary groups apply.
resolve() {
    local who=${1%%:*} group= name id primary folder _
    case $1 in *:*) group=${1#*:} ;; esac
    uid= gid=0 home=/ login=
    case $who in
    root | 0) uid=0 home=/root ;;
    '' | *[!0-9]*) ;;
    *) uid=$who ;;
    esac
    [ -f /etc/passwd ] && while IFS=: read -r name _ id primary _ folder _ || [ "$name" ]; do
        if [ "$name" = "$who" ] || [ "$id" = "$who" ]; then
            uid=$id gid=$primary home=${folder:-/} login=$name
            break
        fi
    done </etc/passwd
    case $group in
    '') ;;
    *[!0-9]*)
        gid= login=
        [ "$group" = root ] && gid=0
        [ -f /etc/group ] && while IFS=: read -r name _ id _ || [ "$name" ]; do
            [ "$name" = "$group" ] && gid=$id && break
        done </etc/group
        ;;
    *) gid=$group login= ;;
    esac
    [ "$uid" ] && [ "$gid" ]
}
