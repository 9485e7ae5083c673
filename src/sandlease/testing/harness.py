"""The settings and fixtures that all the checks share."""

import contextlib
import os
import re
import secrets
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from sandlease import Sandbox
from sandlease.contract import Capability, Provider, Ref
from sandlease.errors import NoProviderAvailable, Unsupported
from sandlease.testing.inventory import Inventory

MIB = 1 << 20

Options = dict[str, Any]


class Harness:
    bulk_bytes = 32 * MIB
    """The size of the large transfers. Lower it where the transport is slow."""
    many_files = 1000
    """How many files the large tree holds."""
    cleanup_seconds = 30.0
    """How long a sandbox may take to go once its lease has ended."""
    other_user = "65534"
    """A user of the guest other than root."""

    @pytest.fixture(scope="class")
    @classmethod
    def spec(cls) -> Options:
        """Options for every create, such as an image. Override it with the same scope."""
        return {}

    @pytest.fixture(scope="class")
    @classmethod
    def options(cls, provider: Provider, spec: Options, inventory: Inventory) -> Options:
        return {"provider": provider, **spec}

    @pytest.fixture(scope="class")
    @classmethod
    def inventory(
        cls, provider: Provider, tmp_path_factory: pytest.TempPathFactory
    ) -> Iterator[Inventory]:
        with pytest.MonkeyPatch.context() as patch:
            if "SANDLEASE_HOME" not in os.environ:
                patch.setenv("SANDLEASE_HOME", str(tmp_path_factory.mktemp("home")))
            with Inventory.open(provider, cls.cleanup_seconds) as inventory:
                earlier = inventory.listing()
                yield inventory
                inventory.wait_for_none_but(earlier)

    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, options: Options, inventory: Inventory) -> Iterator[tuple[Sandbox, Ref]]:
        """One sandbox for all the checks that leave it as they found it."""
        with listed(inventory, options) as pair:
            yield pair

    @pytest.fixture
    def box(self, shared: tuple[Sandbox, Ref]) -> Sandbox:
        return shared[0]

    @pytest.fixture
    def ref(self, shared: tuple[Sandbox, Ref]) -> Ref:
        return shared[1]

    @pytest.fixture
    def place(self, box: Sandbox) -> str:
        """A guest path of this test's own, where nothing exists yet."""
        return f"{box.workdir.rstrip('/')}/{secrets.token_hex(4)}"

    @contextlib.contextmanager
    def flat_memory(self) -> Iterator[None]:
        """Fail if the block holds a large transfer in this process's memory."""
        tracemalloc.start()
        try:
            yield
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < 24 * MIB, f"moving {self.bulk_bytes} bytes took {peak} bytes of memory"


@contextlib.contextmanager
def listed(inventory: Inventory, options: Options, **more: Any) -> Iterator[tuple[Sandbox, Ref]]:
    """A new sandbox, with what the provider calls it."""
    earlier = inventory.listing()
    with Sandbox.ephemeral(**{**options, **more}) as box:
        yield box, inventory.wait_for_one_more(earlier)


def offers(provider: Provider, capability: Capability, attempt: Callable[[], object]) -> bool:
    """Whether the capability is declared. If it isn't, `attempt` must be refused by its name."""
    if capability in provider.capabilities:
        return True
    with pytest.raises((Unsupported, NoProviderAvailable), match=f"(?i){re.escape(capability)}"):
        attempt()
    return False


def offers_option(options: Options, capability: Capability, **option: Any) -> bool:
    """`offers`, for a capability that an option of `create` asks for."""
    return offers(
        options["provider"], capability, lambda: Sandbox.create(**{**options, **option}).destroy()
    )
