"""Finds provider classes, and builds providers from their settings."""

import dataclasses
import functools
import hashlib
import inspect
import os
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from sandlease.contract import Capability, Provider, Ref
from sandlease.core.chains.settings import Settings, load_settings
from sandlease.core.chains.spellings import as_declared
from sandlease.errors import (
    InvalidArgument,
    InvalidSettings,
    ProviderUnavailable,
    SandleaseError,
    Unsupported,
)
from sandlease.host import descriptors
from sandlease.ledger.database import Ledger
from sandlease.ledger.rows import Binding, Resource, Scope
from sandlease.model.options import refuse_unknown

ENTRY_POINT_GROUP = "sandlease.providers"


@dataclass(frozen=True, eq=False)
class Bound:
    """A provider that is ready to use."""

    binding: Binding
    provider: Provider
    scope: str
    fingerprint: str
    """Differs whenever its settings, credentials or scope do."""
    stored: Binding
    ledger: Ledger

    @property
    def name(self) -> str:
        return self.binding.name

    def ref(self, resource: Resource) -> Ref:
        ledger, _, key = resource.key.rpartition("/")
        return Ref(key, ledger or self.ledger.id, resource.native)

    def require(self, capability: Capability) -> None:
        if capability not in self.provider.capabilities:
            raise Unsupported(f"the {self.name} provider doesn't offer {capability}")


@dataclass(frozen=True, eq=False)
class Broken:
    """A provider that can't be used from here, which must not break the rest of its chain."""

    stored: Binding
    error: SandleaseError

    @property
    def name(self) -> str:
        return self.stored.name


class Registry:
    """The providers of one process. Its methods import and read files, so run them in a thread."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._built: dict[bytes, Bound] = {}

    def resolve(self, choice: str | Provider, settings: Settings) -> Bound | Broken:
        """From a name, an import path, or an instance whose settings win over all others."""
        given: dict[str, Any] = {}
        if isinstance(choice, Provider):
            name, path = _identify(type(choice))
            given = _changed_settings(choice)
        elif ":" in choice:
            name, path = _default_name(choice), choice
        else:
            name = choice.lower()
            path = settings.type_of(name)
            if ":" not in path:
                if path.lower() not in installed():
                    refuse_unknown([path], {*installed(), *settings.providers} - {path}, "provider")
                path = installed()[path.lower()]
        try:
            fields = _fields(_load(path))
        except Unsupported as error:
            return Broken(Binding(name, path), error)
        return self.build(Binding(name, path, settings.of(name, fields) | given))

    def restore(self, stored: Binding) -> Bound | Broken:
        """From the ledger, with this process's credentials."""
        try:
            hidden = _secrets(_load(stored.path))
            current = load_settings().of(stored.name, hidden)
            found = {key: current[key] for key in hidden & current.keys()}
            restored = self.build(Binding(stored.name, stored.path, stored.settings | found))
        except SandleaseError as error:
            restored = Broken(stored, error)
        if isinstance(restored, Broken):
            # The credentials may have been given as arguments.
            return next((b for b in self._built.values() if b.stored == stored), restored)
        return restored

    def in_scope_of(self, record: Resource | Scope) -> Bound:
        restored = self.restore(record.binding)
        candidates = [restored] if isinstance(restored, Bound) else []
        if bound := pick([*candidates, *self._built.values()], record):
            return bound
        why = restored.error if isinstance(restored, Broken) else "it uses another one"
        raise Unsupported(
            f"this process can't reach the endpoint and account of {record.binding.name} "
            f"({record.scope.partition(' ')[2]}): {why}. Use the settings that it was made with"
        )

    def build(self, binding: Binding) -> Bound | Broken:
        try:
            cls = _load(binding.path)
        except Unsupported as error:
            return Broken(binding, error)
        variables = [(k, os.environ[k]) for k in os.environ if k.startswith(cls.environment)]
        key = msgspec.json.encode((binding, ascii(sorted(variables))), order="sorted")
        if key in self._built:
            return self._built[key]

        public = {k: v for k, v in binding.settings.items() if k not in _secrets(cls)}
        stored = Binding(binding.name, binding.path, public)
        try:
            provider = _construct(cls, binding, self._ledger.home)
            scope = f"{binding.path} {provider.scope()}"
        except (InvalidSettings, InvalidArgument):
            raise
        except Exception as error:
            if descriptors.ran_out(error):
                raise descriptors.refusal() from error
            return Broken(stored, as_ours(error))
        fingerprint = hashlib.sha256(key + scope.encode()).hexdigest()
        bound = Bound(binding, provider, scope, fingerprint, stored, self._ledger)
        return self._built.setdefault(key, bound)


def pick(providers: Iterable[Bound], record: Resource | Scope) -> Bound | None:
    """A provider in the record's scope, and the very one that made it if that is among them."""
    in_scope = [bound for bound in providers if bound.scope == record.scope]
    exact = [bound for bound in in_scope if bound.stored == record.binding]
    return next(iter(exact or in_scope), None)


def as_ours(error: Exception) -> SandleaseError:
    """Whatever else a provider raises is an outage of that provider."""
    if isinstance(error, SandleaseError):
        return error
    if isinstance(error, ExceptionGroup):
        return as_ours(error.exceptions[0])
    outage = ProviderUnavailable(f"{type(error).__name__}: {error}".removesuffix(": "))
    ours = descriptors.refusal() if descriptors.ran_out(error) else outage
    ours.__cause__ = error
    return ours


@functools.cache
def installed() -> dict[str, str]:
    """The import path of each installed provider, by name."""
    from importlib.metadata import entry_points

    return {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def class_at(path: str) -> type[Provider] | None:
    try:
        return _load(path)
    except Unsupported:
        return None


def broken_plugins() -> dict[str, Unsupported]:
    broken = {}
    for name, path in installed().items():
        try:
            _load(path)
        except Unsupported as error:
            broken[name] = error
    return broken


@functools.cache
def _load(path: str) -> type[Provider]:
    try:
        cls = pkgutil.resolve_name(path)
    except (Exception, SystemExit) as error:
        if descriptors.ran_out(error):
            raise descriptors.refusal() from error
        raise Unsupported(
            f"its plugin {path} can't be loaded ({type(error).__name__}: {error}): "
            "mend or reinstall it"
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, Provider)):
        raise Unsupported(f"its plugin {path} isn't a subclass of sandlease.Provider")
    if inspect.isabstract(cls):
        missing = ", ".join(sorted(cls.__abstractmethods__))
        raise Unsupported(f"its plugin {path} must implement {missing}")
    return cls


def _construct(cls: type[Provider], binding: Binding, home: Path) -> Provider:
    try:
        refuse_unknown(binding.settings, _fields(cls), "setting")
        provider = msgspec.convert(as_declared(cls, binding.settings), cls, strict=False)
    except (InvalidArgument, msgspec.ValidationError) as error:
        raise InvalidSettings(f"in the settings of the {binding.name} provider: {error}") from None
    provider.home = home
    return provider


def _identify(cls: type[Provider]) -> tuple[str, str]:
    for name, path in installed().items():
        module, _, attribute = path.partition(":")
        if attribute == cls.__name__ and f"{cls.__module__}.".startswith(f"{module}."):
            return name, path
    if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__:
        raise InvalidArgument(
            f"the warden must import {cls.__name__}: define it at the top level of a module"
        )
    path = f"{cls.__module__}:{cls.__qualname__}"
    return _default_name(path), path


def _default_name(path: str) -> str:
    return path.rpartition(":")[2].lower().removesuffix("provider") or "provider"


def _changed_settings(provider: Provider) -> dict[str, Any]:
    changed = {
        name: getattr(provider, name)
        for name, field in _fields(type(provider)).items()
        if getattr(provider, name) != field.default
    }
    # Through JSON, so that they equal what the ledger and the warden get.
    return dict(msgspec.json.decode(msgspec.json.encode(changed, enc_hook=os.fspath)))


@functools.cache
def _fields(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)}


def _secrets(cls: type[Provider]) -> set[str]:
    return {name for name, field in _fields(cls).items() if field.metadata.get("secret")}
