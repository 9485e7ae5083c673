"""Which characters may stand in a line that is shown to people."""

import re

from sandlease.errors import InvalidArgument

# Not `str.isprintable`, which also refuses no-break spaces, joiners and the newest emoji.
CONTROLS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029"  # a terminal obeys these
    "\u202a-\u202e\u2066-\u2069"  # these reorder the text that follows
    "\ud800-\udfff]"  # and these stand for bytes that aren't UTF-8
)


def require_one_line(text: str, what: str) -> None:
    if found := CONTROLS.search(text):
        if "\ud800" <= found[0] <= "\udfff":
            raise InvalidArgument(f"{what} isn't valid UTF-8")
        raise InvalidArgument(
            f"{what} must be one line of plain text, and holds the control character {found[0]!a}"
        )
