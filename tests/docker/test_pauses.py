"""A user's pause is told from the short one of a snapshot, however many look at once."""

import asyncio

from sandlease import Sandbox
from sandlease.testing.inventory import Inventory


def test_a_paused_sandbox_is_paused_to_all_who_look_at_once(on_docker):
    with (
        Sandbox.ephemeral(**on_docker) as box,
        Inventory.open(on_docker["provider"], patience=60) as inventory,
    ):
        [ref] = [ref for key, ref in inventory.listing().items() if box.id[3:] in key]
        box.pause()

        async def look_together(provider):
            return await asyncio.gather(*(provider.inspect(ref) for _ in range(8)))

        assert [state.phase for state in inventory.ask(look_together)] == ["paused"] * 8
