"""Which host ids own an image's files."""

from msgspec import Struct

Ranges = tuple[tuple[int, int, int], ...]

_NOBODY = 65534


class IdMap(Struct, frozen=True):
    """Rows of (first id in the image, first id on the host, count), as in /proc/PID/uid_map."""

    uids: Ranges
    gids: Ranges

    def to_host(self, uid: int, gid: int) -> tuple[int, int]:
        return _to_host(self.uids, uid), _to_host(self.gids, gid)

    def to_image(self, uid: int, gid: int) -> tuple[int, int]:
        return _to_image(self.uids, uid), _to_image(self.gids, gid)

    def seen_from_inside(self) -> "IdMap":
        """The same owners, for a process in a user namespace that has this map."""
        return IdMap(
            tuple((first, first, count) for first, _, count in self.uids),
            tuple((first, first, count) for first, _, count in self.gids),
        )


def _to_host(ranges: Ranges, wanted: int) -> int:
    for choice in (wanted, _NOBODY, 0):
        for inside, outside, count in ranges:
            if inside <= choice < inside + count:
                return outside + choice - inside
    raise ValueError("an id map must cover root")


def _to_image(ranges: Ranges, owner: int) -> int:
    for inside, outside, count in ranges:
        if outside <= owner < outside + count:
            return inside + owner - outside
    return 0
