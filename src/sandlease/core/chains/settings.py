"""Reads `sandlease.toml` and the `SANDLEASE_*` variables, which win over it."""

import functools
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from sandlease.errors import InvalidArgument, InvalidSettings
from sandlease.host.paths import settings_file
from sandlease.model.options import refuse_unknown

# With their import paths, since a search of the entry points would slow every short run.
DEFAULT_CHAIN = {
    "local": "sandlease.providers.local:LocalProvider",
    "docker": "sandlease.providers.docker:DockerProvider",
}
_MAX_BYTES = 1 << 20


class Settings(Struct, frozen=True):
    provider: str | list[str] = ",".join(DEFAULT_CHAIN)
    providers: dict[str, dict[str, Any]] = {}

    @property
    def chain(self) -> str | list[str]:
        return os.environ.get("SANDLEASE_PROVIDER", "").strip() or self.provider

    def type_of(self, name: str) -> str:
        """An installed provider's name, or an import path."""
        kind = str(self.providers.get(name, {}).get("type", name))
        return DEFAULT_CHAIN.get(kind.lower(), kind)

    def of(self, name: str, fields: Iterable[str]) -> dict[str, Any]:
        """One provider's settings."""
        found = {key: value for key, value in self.providers.get(name, {}).items() if key != "type"}
        for field in fields:
            variable = variable_for(name, field)
            if value := os.environ.get(variable, "").strip():
                found[field] = _parse_variable(variable, value)
        return found


def variable_for(provider: str, setting: str) -> str:
    return f"SANDLEASE_{provider}_{setting}".upper().replace("-", "_")


def load_settings() -> Settings:
    path = settings_file()
    try:
        file = path.stat()
        return _load(path, file.st_mtime_ns, file.st_size)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.environ.get("SANDLEASE_CONFIG"):
            return Settings()
        raise InvalidSettings(f"can't read the settings file {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise InvalidSettings(f"{path} isn't UTF-8: save it as UTF-8") from None
    except RecursionError:
        raise InvalidSettings(f"{path} is nested too deeply to be a settings file") from None
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, InvalidArgument) as error:
        raise InvalidSettings(f"{path}: {error}") from None


@functools.lru_cache(maxsize=8)
def _load(path: Path, modified: int, size: int) -> Settings:
    if size > _MAX_BYTES:
        raise InvalidArgument("a settings file is limited to 1 MiB")
    table = _lower_keys(tomllib.loads(path.read_text(encoding="utf-8-sig")), depth=3)
    if isinstance(table.get("provider"), dict):
        raise InvalidArgument("a provider's table is [providers.NAME], not [provider.NAME]")
    for key, value in table.items():
        if isinstance(value, dict) and not key.startswith("prov"):
            raise InvalidArgument(f"unknown table [{key:.80}]: did you mean [providers.{key:.80}]?")
    refuse_unknown(table, Settings.__struct_fields__, "setting")
    for name, own in table["providers"].items() if isinstance(table.get("providers"), dict) else ():
        if not isinstance(own, dict):
            raise InvalidArgument(f"put {name!r:.80} in a table such as [providers.local]")
    return msgspec.convert(table, Settings)


def _lower_keys(table: Any, depth: int) -> Any:
    """Our own keys ignore case, and a setting's may have hyphens for underscores. Deeper ones,
    such as node labels, are the user's data."""
    if not depth or not isinstance(table, dict):
        return table
    lowered = {}
    for key, value in table.items():
        ours = key.lower().replace("-", "_") if depth == 1 else key.lower()
        if ours in lowered:
            raise InvalidArgument(f"{key!r} is given twice, in different spellings: keep one")
        lowered[ours] = _lower_keys(value, depth - 1)
    return lowered


def _parse_variable(variable: str, value: str) -> Any:
    try:
        return msgspec.json.decode(value) if value.startswith(("[", "{")) else value
    except msgspec.DecodeError as error:
        raise InvalidSettings(f"{variable} starts like JSON, but isn't: {error}") from None
