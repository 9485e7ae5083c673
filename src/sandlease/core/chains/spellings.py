"""Turns a provider's settings, as people write them, into the types that it declares."""

import re
import types
import typing
from typing import Annotated, Any, Literal, get_args, get_origin

from sandlease.model.options import parse_switch
from sandlease.model.units import Seconds, parse_duration


def as_declared(cls: type, settings: dict[str, Any]) -> dict[str, Any]:
    """What isn't understood here is left as it is, for msgspec to convert or refuse."""
    hints = typing.get_type_hints(cls, include_extras=True) if settings else {}
    return {
        name: _seconds(name, value) if _is_time(cls, name) else _value(name, value, hints[name])
        for name, value in settings.items()
    }


def _is_time(cls: type, name: str) -> bool:
    """A subclass that only changes a default needn't say so again."""
    hints = (typing.get_type_hints(base, include_extras=True).get(name) for base in cls.__mro__)
    return any(hint in (Seconds, Seconds | None) for hint in hints)


def _seconds(name: str, value: Any) -> float | None:
    if str(value).lower() in ("none", "null"):
        return None
    return parse_duration(value, name, may_be_zero=True)


def _value(name: str, value: Any, hint: Any) -> Any:
    is_union = get_origin(hint) in (typing.Union, types.UnionType)
    kinds = [kind for kind in get_args(hint) if kind is not type(None)] if is_union else [hint]
    if len(kinds) > 1 or value in (None, "null"):
        return value
    kind = get_args(kinds[0])[0] if get_origin(kinds[0]) is Annotated else kinds[0]
    if kind is bool:
        return parse_switch(value, name)
    if kind is str and type(value) is int:
        return str(value)
    if not isinstance(value, str):
        return value
    items = [item.strip() for item in value.split(",") if item.strip()]
    if get_origin(kind) is Literal:
        return next((each for each in get_args(kind) if _plain(each) == _plain(value)), value)
    if get_origin(kind) in (list, tuple, set, frozenset):
        return items
    if get_origin(kind) is dict and all("=" in item for item in items):
        return dict(re.split(r"\s*=\s*", item, maxsplit=1) for item in items)
    return value


def _plain(word: object) -> str:
    return str(word).strip().lower().replace("_", "-")
