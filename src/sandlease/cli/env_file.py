"""Reads the files of `--env-file`."""

import re
from pathlib import Path

import click

_MAX_ENV_FILE = 1 << 20


def read_env_file(path: Path) -> list[str]:
    """One `[export] KEY[=VALUE]` a line. Quotes around a whole value are taken off."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_ENV_FILE + 1)
    except UnicodeDecodeError:
        raise click.ClickException(f"{path} isn't UTF-8: save it as UTF-8") from None
    if len(text) > _MAX_ENV_FILE:
        raise click.ClickException(f"{path} is over the 1 MiB that an env file may have")
    assignments = []
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if not line or line.startswith("#"):
            continue
        match = re.fullmatch(r"(?:export\s+)?([\w.-]+)(?:\s*=(.*))?", line)
        if match is None:
            raise click.ClickException(f"{path}, line {number}: write KEY=VALUE, or start with #")
        name, value = match.groups()
        if quoted := re.fullmatch(r"""\s*(['"])(.*?)\1(\s+#.*)?""", value or ""):
            value = quoted[2]
        elif re.search(r"""^\s*['"]|\s#""", value or ""):
            # Docker would keep the quote or the "#" in the value, and a shell wouldn't.
            raise click.ClickException(f"{path}, line {number}: put the whole value in quotes")
        elif value:
            value = value.lstrip()
        assignments.append(name if value is None else f"{name}={value}")
    return assignments
