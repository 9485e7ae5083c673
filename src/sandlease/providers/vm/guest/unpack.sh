# Fills the empty filesystem on the first disk from the tar that is the second.
set -e
mount -t ext4 -o noinit_itable /dev/vda /image
cd /image
rmdir lost+found
tar -x --numeric-owner -f /dev/vdb
for folder in dev proc sys etc tmp; do
    [ -d $folder ] && [ ! -L $folder ] && continue
    [ -L $folder ] && [ $folder = etc -o $folder = tmp ] && continue
    rm -f $folder
    mkdir $folder
    [ $folder != tmp ] || chmod 1777 tmp
done
# What an engine would mount here, images leave empty.
if [ ! -L etc ]; then
    rm -rf etc/hosts etc/hostname
    printf '127.0.0.1 localhost sandbox\n::1 localhost\n' >etc/hosts
    echo sandbox >etc/hostname
fi
cd /
umount /image
