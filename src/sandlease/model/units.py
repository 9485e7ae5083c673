"""Durations and sizes as people write them."""

import re
from datetime import timedelta

from sandlease.errors import InvalidArgument

Duration = float | timedelta | str
Size = int | str

_NUMBER = r"(\d{1,15}(?:\.\d{1,15})?)\s?"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(_NUMBER + r"(ms|s|m|h|d)\s?")
_LONGEST = timedelta(days=36500).total_seconds()

# A bare "512m" is binary, as it is for Docker.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def parse_duration(value: Duration, option: str) -> float:
    """Seconds, from a number, a `timedelta` or text such as "90", "10m" or "1h30m"."""
    seconds = 0.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and len(value) < 100:
        text = value.strip().lower()
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif not _DURATION_PART.sub("", text):
            seconds = sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(text))
    if not 0 < seconds <= _LONGEST:
        raise InvalidArgument(
            f"{option} must be a duration above zero and under 100 years, "
            f"such as 30, '90s', '10m' or '1h30m', not {value!r:.80}"
        )
    return float(seconds)


def parse_optional_duration(value: Duration | None, option: str) -> float | None:
    return None if value is None else parse_duration(value, option)


def parse_size(value: Size, option: str) -> int:
    """Bytes, from a number or text such as "512MiB", "2GB" or "1g"."""
    size = 0
    if isinstance(value, int) and not isinstance(value, bool):
        size = value
    elif isinstance(value, str):
        match = re.fullmatch(_NUMBER + "([a-z]*)", value.strip().lower())
        if match and match[2] in _BYTES:
            size = int(float(match[1]) * _BYTES[match[2]])
    if not 0 < size < 2**63:
        raise InvalidArgument(
            f"{option} must be a size above zero, such as 1048576, '512MiB' or '2GB', "
            f"not {value!r:.80}"
        )
    return size
