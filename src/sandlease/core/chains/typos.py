"""Finds the tables and variables that nothing would read."""

import dataclasses
import difflib
import os
from collections.abc import Collection, Iterator
from typing import Any

from sandlease.core.chains.registry import Bound, Broken, class_at, installed
from sandlease.core.chains.settings import DEFAULT_CHAIN, Settings, variable_for
from sandlease.errors import InvalidSettings
from sandlease.host.paths import settings_file
from sandlease.model.options import suggest

_PREFIX = "SANDLEASE_"
_OWN = ("SANDLEASE_HOME", "SANDLEASE_CONFIG", "SANDLEASE_PROVIDER")
# Those of our test suite, and the one that a command has in its sandbox.
_RESERVED = ("SANDLEASE_TEST_", "SANDLEASE_COMMAND")


def refuse_typos(settings: Settings, members: Collection[Bound | Broken]) -> None:
    """Loads no provider beyond the chain's, unless a variable looks like a slip for it."""
    paths = {member.name: member.stored.path for member in members}
    for name, table in settings.providers.items():
        if not ("type" in table or name in paths or name in DEFAULT_CHAIN or name in installed()):
            raise InvalidSettings(
                f"{settings_file()}: [providers.{name:.80}] is for no installed provider: "
                f"{suggest(name, installed())} To define a new name, give its table a `type`"
            )
    for variable, meant in unread_variables(settings, paths):
        if meant:
            raise InvalidSettings(f"unknown variable {variable:.80}: {suggest(variable, meant)}")


def unread_variables(settings: Settings, paths: dict[str, str]) -> Iterator[tuple[str, set[str]]]:
    """Each with those that it may be a slip for, given the chain's import paths by name.

    One that is like none of ours may be another program's. Kubernetes, for one, sets
    SANDLEASE_PORT in the pods beside a service of that name.
    """
    for variable in os.environ:
        if not variable.upper().startswith(_PREFIX) or variable.startswith(_RESERVED):
            continue
        if variable in _OWN or not os.environ[variable].strip():
            continue
        if any(_reads(name, path, variable) for name, path in paths.items()):
            continue
        defined = {name: settings.type_of(name) for name in settings.providers}
        known = installed() | {k: installed().get(v.lower(), v) for k, v in defined.items()} | paths
        word, _, rest = variable.upper().removeprefix(_PREFIX).partition("_")
        meant = {own for own in _OWN if _is_like(word, own.removeprefix(_PREFIX))}
        for name, path in known.items():
            if variable.upper().startswith(variable_for(name, "")):
                if _reads(name, path, variable):
                    break
                meant |= _variables(name, path)
            elif _is_like(word, name.upper()):
                meant |= {variable_for(name, rest)} & _variables(name, path)
        else:
            yield variable, meant


def _reads(name: str, path: str, variable: str) -> bool:
    if (cls := class_at(path)) is None:  # a broken plugin has its own error
        return variable.startswith(variable_for(name, ""))
    return variable in _variables(name, path) or variable.startswith(cls.environment)


def _variables(name: str, path: str) -> set[str]:
    cls: Any = class_at(path)
    return {variable_for(name, field.name) for field in dataclasses.fields(cls)} if cls else set()


def _is_like(word: str, other: str) -> bool:
    return difflib.SequenceMatcher(None, word, other).ratio() >= 0.75
