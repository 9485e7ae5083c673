# Process 1 as commands see it.
read -r pid _ </proc/self/stat
mount -t proc -o nosuid,nodev,noexec proc /proc
echo "$pid" >/run/born
while :; do
    sleep 1000000 &
    wait
done 2>/dev/null
