"""Which of the host's Pythons a guest with no image gets. Everything here blocks.

What a guest installs leads into the Python that it had, by links and `#!` lines. So a sandbox and
its snapshots record that Python, and keep it whichever one opens them.
"""

import os
import sys
from pathlib import Path
from typing import NamedTuple, Self

from sandlease.providers.local.channel import Message

_MOST_GUESSES = 8


class Python(NamedTuple):
    executable: str
    real: str
    """The file that `executable` led to."""
    prefix: str
    """Its virtual environment, if it has one."""
    bases: tuple[str, ...]
    """The installation beneath that, by each of its paths."""

    @classmethod
    def running(cls) -> Self:
        executable = os.path.abspath(sys.executable)  # it keeps the ".." of how it was called
        bases = (os.path.realpath(sys.base_prefix), sys.base_prefix)
        return cls(executable, os.path.realpath(executable), sys.prefix, bases)

    def is_installed(self) -> bool:
        return os.path.realpath(self.executable) == self.real and os.path.exists(self.real)


def for_files(record: Message, running: Python, cache: Path) -> tuple[Python, ...]:
    """Those that a stopped sandbox or a snapshot needs, with the guest's `python3` first."""
    if not record.get("pythons"):
        return tuple(dict.fromkeys([running, *_guessed(cache)]))
    had = [Python(**each | {"bases": tuple(each["bases"])}) for each in record["pythons"]]
    return tuple(had if had[0].is_installed() else dict.fromkeys([running, *had]))


def _guessed(cache: Path) -> list[Python]:
    """For a record from before they named theirs: the Pythons that used this home back then.

    Each left a skeleton with its mount points. A guest's own links would be no safe guide.
    """
    guesses = []
    skeletons = sorted(cache.glob("skeleton-*"), key=os.path.getmtime, reverse=True)
    for skeleton in skeletons[:_MOST_GUESSES]:
        prefixes = sorted(path.parent for path in skeleton.glob("*/**/bin"))
        venvs, bases = [], []
        for prefix in prefixes:
            on_host = f"/{prefix.relative_to(skeleton)}"
            if (prefix / "pyvenv.cfg").exists():
                venvs.append(on_host)
            elif (prefix / "lib").exists():
                bases.append(on_host)
        if venvs or bases:
            base = (*bases, "/usr")[0]
            own = (*venvs, base)[0]
            executable = f"{own}/bin/python3"
            real = executable if os.path.exists(executable) else f"{base}/bin/python3"
            guesses.append(Python(executable, os.path.realpath(real), own, tuple(bases)))
    return guesses
