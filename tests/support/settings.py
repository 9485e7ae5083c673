"""A provider with a setting of each type."""

from dataclasses import field
from typing import Literal

from sandlease.contract import Seconds
from sandlease.providers.local import LocalProvider


class ManySettings(LocalProvider):
    rolling_deadline: float | None = 1.0
    retention: Seconds = 1.0
    share: float = 1.0
    is_on: bool | None = None
    names: list[str] = field(default_factory=list)
    pairs: dict[str, str] = field(default_factory=dict)
    mode: Literal["ReadOnly", "ReadWrite"] = "ReadOnly"
    uid: str | None = None
