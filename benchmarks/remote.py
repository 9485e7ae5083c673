"""The remote provider on loopback: what it adds to a direct call, and 200 clients at once."""

import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path

from measure import medians, report, scratch_home

from sandlease import AsyncSandbox, Sandbox

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.server import Server

CLIENTS = 200
COMMANDS_EACH = 10


def one_at_a_time(provider):
    with Sandbox.ephemeral(provider=provider) as far, Sandbox.ephemeral(provider="local") as near:
        taken = medians(500, remote=lambda: far.run(["true"]), direct=lambda: near.run(["true"]))
        added = taken["remote"] - taken["direct"]
        target = f"at most 3 ms more; it is {added:.2f}"
        report("remote: a command", taken["remote"], "local", taken["direct"], target)

        data = os.urandom(64 << 20)
        for what, move in {
            "write 64 MiB": lambda box: box.files.write("big", data),
            "read 64 MiB": lambda box: box.files.read_bytes("big"),
        }.items():
            taken = medians(5, 1, remote=lambda m=move: m(far), direct=lambda m=move: m(near))
            report(f"remote: {what}", taken["remote"], "local", taken["direct"])

    def whole_life(on):
        with Sandbox.ephemeral(provider=on) as box:
            box.run(["true"])

    taken = medians(30, remote=lambda: whole_life(provider), direct=lambda: whole_life("local"))
    report("remote: create, run, destroy", taken["remote"], "local", taken["direct"])


async def all_at_once(provider):
    """The clients are tasks, each on its own connection. All hold a sandbox at the same time."""
    everyone = asyncio.Barrier(CLIENTS)

    async def client(number):
        try:
            async with AsyncSandbox.ephemeral(provider=provider) as box:
                await everyone.wait()
                await box.files.write("number", str(number))
                for _ in range(COMMANDS_EACH):
                    assert (await box.run(["cat", "number"])).stdout == str(number)
        except Exception:
            await everyone.abort()
            raise

    began = time.perf_counter()
    outcomes = await asyncio.gather(*map(client, range(CLIENTS)), return_exceptions=True)
    errors = [outcome for outcome in outcomes if outcome]
    print(
        f"remote: {CLIENTS} clients, each create + write + {COMMANDS_EACH} commands + destroy: "
        f"{time.perf_counter() - began:.1f} s, {len(errors)} errors (target: none)",
        *{repr(error) for error in errors},
        sep="\n",
    )


if __name__ == "__main__":
    with (
        scratch_home(),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Server(folder) as server,
    ):
        one_at_a_time(server.provider())
        asyncio.run(all_at_once(server.provider()))
