"""Guards `tarfile` against an untrusted extended header."""

import re
import tarfile
from types import SimpleNamespace
from typing import Any

_EXTENDED = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_RECORD = re.compile(rb"(\d{1,20}) [^=]+=")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONGER_THAN_A_NAME = b"0" * 256


class UntrustedEntry(tarfile.TarInfo):
    """Older Pythons spend quadratic time and memory on overlapping records and runs of digits."""

    def _proc_member(self, tar: Any) -> Any:
        source = tar.fileobj

        def read_records(size: int) -> bytes:
            tar.fileobj = source
            return _checked(source.read(size))

        if self.type in _EXTENDED:
            tar.fileobj = SimpleNamespace(read=read_records)  # for tarfile's next read only
        return super()._proc_member(tar)  # type: ignore[misc]


def _checked(records: bytes) -> bytes:
    if _LONGER_THAN_A_NAME in records.translate(_DIGITS_AS_ZEROS):
        raise tarfile.ReadError("an extended header holds over 255 digits in a row")
    start = 0
    while start < len(records) and records[start]:
        record = _RECORD.match(records, start)
        if not record or not record.end() < start + int(record[1]) <= len(records):
            raise tarfile.ReadError("an extended header is malformed")
        start += int(record[1])
    return records
