"""Reads the files of `--env-file`."""

import io
import re
from pathlib import Path

import click

_MAX_ENV_FILE = 1 << 20
# python-dotenv's time grows with the square of such a run.
_LONG_GAP = re.compile(r"\S[^\S\n]{1001}")
_UNQUOTED_WITH_HASH = re.compile(r"[^=]*=(?!\s*['\"])[^#]*\s#[^\s#]")


def read_env_file(path: Path) -> list[str]:
    """Each KEY=VALUE or KEY of a dotenv file. No `$NAME` is expanded."""
    # `dotenv_values` would only log a bad line, and go on without it.
    from dotenv.parser import parse_stream

    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_ENV_FILE + 1)
    except UnicodeDecodeError:
        raise click.ClickException(f"{path} isn't UTF-8: save it as UTF-8") from None
    if len(text) > _MAX_ENV_FILE:
        raise click.ClickException(f"{path} is over the 1 MiB that an env file may have")
    if gap := _LONG_GAP.search(text):
        line = text.count("\n", 0, gap.start()) + 1
        raise click.ClickException(f"{path}, line {line}: keep to 1,000 spaces in a row")
    assignments = []
    for name, value, (source, line), is_broken in parse_stream(io.StringIO(text)):
        line += source.count("\n", 0, len(source) - len(source.lstrip()))
        if is_broken or (name and not re.fullmatch(r"[\w.-]+", name)):
            fix = "write KEY=VALUE, with any quotes around the whole value, or start with #"
            raise click.ClickException(f"{path}, line {line}: {fix}")
        if name and value and _UNQUOTED_WITH_HASH.match(source):
            # As in "TITLE=fix #12", which Docker keeps whole and dotenv would cut short.
            fix = "put the whole value in quotes, or a space after a comment's #"
            raise click.ClickException(f"{path}, line {line}: {fix}")
        if name:
            assignments.append(name if value is None else f"{name}={value}")
    return assignments
