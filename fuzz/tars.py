"""Tars made from choices. Random bytes would hardly ever get past a header's checksum.

Names come from a few words, so that entries collide, and no damage is done to them, so that the
only place outside the root that a tar can name is the one that the target watches.
"""

import tarfile

_NAMES = [*"aaaaabbbbcc", ".wh.a", ".wh.b", ".wh..wh..opq", "é\udce9", "n" * 120]
_ODD_NAMES = ["..", "..", "outside", ".", ".wh.", ".wh...", "n" * 256, "a\0" + "n" * 100]
_TYPES = [
    *[tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE] * 4,
    *[tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE],
]
_EXTENDED = [
    *("size", "uid", "mtime", "hdrcharset", "comment"),
    *("GNU.sparse.size", "GNU.sparse.map", "GNU.sparse.realsize", "GNU.sparse.numbytes"),
]
_VALUES = [
    "0",
    "1",
    "-1",
    "-512",
    "-1536",
    "nan",
    "inf",
    "1e99",
    "9" * 30,
    "",
    "x",
    "0,1,9,1",
    "1" * 300,
]
# The offset and size of a header's mode, owner, size and time.
_NUMBERS = [(100, 8), (108, 8), (124, 12), (124, 12), (136, 12)]


def make_tar(choices, outside, most_entries=8):
    entries = [_entry(choices, outside) for _ in range(1 + choices.below(most_entries))]
    tar = b"".join(entries) + bytes(1024)
    return tar[: choices.below(256) * 37] if choices.below(32) == 31 else tar


def _path(choices, outside):
    names = [
        choices.pick(_ODD_NAMES if choices.below(16) == 15 else _NAMES)
        for _ in range(choices.pick((1, 1, 1, 2, 2, 3)))
    ]
    return choices.pick([""] * 28 + ["./", "../", f"{outside}/", f"{outside}/"]) + "/".join(names)


def _entry(choices, outside):
    member, data = tarfile.TarInfo(_path(choices, outside)), b""
    member.type = choices.pick(_TYPES)
    # The owner keeps its rights, so that an ordinary user can read the result back.
    member.mode = choices.pick((0o755, 0o700, 0o4755, 0o3777))
    if member.isreg():
        data = choices.pick((b"", b"1", b"two", b"3" * 600))
        member.size = len(data)
    elif member.issym() and choices.below(2):
        member.linkname = choices.pick((".", "..", "../outside", str(outside), f"{outside}/a"))
    elif member.issym() or member.islnk():
        member.linkname = _path(choices, outside)

    damage = choices.below(32)
    if damage == 31:
        member.pax_headers = {choices.pick(_EXTENDED): choices.pick(_VALUES)}
    elif damage == 30:
        member.pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
    form = tarfile.PAX_FORMAT if member.pax_headers or damage % 2 else tarfile.GNU_FORMAT
    headers = bytearray(member.tobuf(form, "utf-8"))
    if damage in (28, 29):
        start = choices.pick((0, len(headers) - 512))
        headers[start : start + 512] = _damaged(choices, headers[start : start + 512])
    return bytes(headers) + data + bytes(-len(data) % 512)


def _damaged(choices, header):
    header[100:108] = b"0000755\0"  # An extended header has no mode, and may become a file.
    if choices.below(2):
        header[156] = choices.pick(b"SLKxg7V\0")
    else:
        start, size = choices.pick(_NUMBERS)
        number = choices.pick((-1, -513, -1025, 0o777, 2**31 + 0o777, 2**55 + 0o777))
        header[start : start + size] = tarfile.itn(number, size, tarfile.GNU_FORMAT)
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return header
