# Makes a missing working directory, which is then the user's: workdir.sh USER FOLDER
. /dev/.sandlease/user.sh
resolve "$1" || exit 67
[ -d "$2" ] || { mkdir -p "$2" && chown "$uid:$gid" "$2/"; } || exit 73
