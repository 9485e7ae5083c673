"""Providers in the order that they are tried."""

import hashlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sandlease.contract import Catalog, Provider
from sandlease.core.chains.registry import Bound, Broken, Registry
from sandlease.core.chains.settings import load_settings
from sandlease.core.chains.typos import refuse_typos
from sandlease.errors import InvalidArgument, NoProviderAvailable, SandleaseError
from sandlease.host.processes import own_space
from sandlease.ledger.rows import Binding

ProviderChoice = str | Provider | Sequence[str | Provider]
MAX_CHAIN = 32
_CODE = (sys.prefix, os.path.realpath(__file__))


@dataclass(frozen=True)
class Chain:
    members: tuple[Bound | Broken, ...]

    @property
    def usable(self) -> list[Bound]:
        return [member for member in self.members if isinstance(member, Bound)]

    @property
    def bindings(self) -> list[Binding]:
        """With their secrets."""
        return [m.binding if isinstance(m, Bound) else m.stored for m in self.members]

    @property
    def stored(self) -> list[Binding]:
        return [member.stored for member in self.members]

    @property
    def catalog(self) -> Catalog | None:
        first = self.members[0]
        return first.provider.catalog if isinstance(first, Bound) else None

    @cached_property
    def profile(self) -> str:
        """Chains with the same profile can share a warden."""
        parts = [m.fingerprint if isinstance(m, Bound) else m.name for m in self.members]
        # Not the home's path: a warden can't leave the ledger that it has open for a later one.
        ledgers = [(bound.ledger.id, bound.ledger.inode) for bound in self.usable]
        return hashlib.sha256(ascii([_CODE, own_space(), ledgers, parts]).encode()).hexdigest()[:16]


def resolve_chain(registry: Registry, choice: ProviderChoice | None) -> Chain:
    settings = load_settings()
    if choice is None:
        choice = settings.chain
    choices: list[str | Provider] = []
    for each in choice if isinstance(choice, list | tuple) else [choice]:
        if isinstance(each, str):
            choices += filter(None, map(str.strip, each.split(",")))
        elif isinstance(each, Provider):
            choices.append(each)
        else:
            raise InvalidArgument(f"a provider is a name or a Provider instance, not {each!r:.80}")
    if not 0 < len(choices) <= MAX_CHAIN:
        raise InvalidArgument(f"name from 1 to {MAX_CHAIN} providers, not {len(choices)}")
    members = tuple(registry.resolve(each, settings) for each in choices)
    refuse_typos(settings, members)
    return Chain(members)


def nobody_served(refusals: Sequence[tuple[str, SandleaseError]]) -> NoProviderAvailable:
    separator = "\n  " if len(refusals) > 1 else " "
    listed = "".join(f"{separator}{name}: {error}" for name, error in refusals)
    error = NoProviderAvailable(f"no provider could serve the sandbox.{listed}", dict(refusals))
    error.__cause__ = refusals[-1][1]
    return error
