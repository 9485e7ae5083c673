"""Calls that a destroy overtakes between two of their requests."""

import pytest

from sandlease import Sandbox
from sandlease.errors import SandboxGone
from sandlease.providers.docker.container import Container
from sandlease.testing.inventory import Inventory


@pytest.mark.parametrize(
    "call",
    [
        lambda provider, ref: provider.pause(ref),
        lambda provider, ref: provider.set_network(ref, "none"),
    ],
    ids=["pause", "set_network"],
)
def test_a_call_that_a_destroy_overtakes_leaves_no_folder(on_docker, monkeypatch, call):
    look_up = Container.look_up

    with Inventory.open(on_docker["provider"], 30) as inventory:
        earlier = inventory.listing()
        with Sandbox.ephemeral(**on_docker):
            ref = inventory.wait_for_one_more(earlier)

            async def look_up_and_destroy(*arguments):
                container = await look_up(*arguments)
                monkeypatch.undo()
                await inventory.provider.destroy(ref)
                return container

            monkeypatch.setattr(Container, "look_up", look_up_and_destroy)
            with pytest.raises(SandboxGone):
                inventory.ask(lambda provider: call(provider, ref))
            assert not (inventory.provider.home / "docker" / ref.key).exists()
            assert inventory.phase(ref) is None
