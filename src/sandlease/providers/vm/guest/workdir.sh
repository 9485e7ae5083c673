# Makes a working directory that the user can write: workdir.sh USER FOLDER
. /dev/.sandlease/user.sh
resolve "$1" || exit 67
[ -d "$2" ] || mkdir -p "$2" || exit 73
if [ "$uid" != 0 ] && [ "$2" != / ]; then
    case $(stat -Lc %a "$2") in *7) ;; *) chown "$uid:$gid" "$2/" ;; esac
fi
