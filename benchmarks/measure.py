"""Times several things in turn, so that whatever else the machine does slows them all alike."""

import contextlib
import os
import statistics
import tempfile
import time

from sandlease import Sandbox


def medians(rounds, warm_up=3, rest=0, **contenders):
    """Median milliseconds of each callable, over interleaved rounds.

    With a `rest` before each call, what one leaves to the background doesn't slow the next.
    """
    times = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, contender in contenders.items():
            if rest:
                time.sleep(rest)
            start = time.perf_counter()
            contender()
            times[name].append((time.perf_counter() - start) * 1000)
    return {name: statistics.median(taken[warm_up:]) for name, taken in times.items()}


def one_cycle(**spec):
    with Sandbox.ephemeral(**spec) as box:
        box.run(["true"], check=True)


def report(what, ours, beside, theirs, target=""):
    print(
        f"{what:<44} {ours:9.2f} ms | {beside:<32} {theirs:9.2f} ms | "
        f"{ours / theirs:6.2f}x  {target and f'(target: {target})'}",
        flush=True,
    )


@contextlib.contextmanager
def scratch_home():
    """Point this process and its children at an empty state home."""
    with tempfile.TemporaryDirectory(prefix="sandlease-", ignore_cleanup_errors=True) as folder:
        os.environ["SANDLEASE_HOME"] = folder
        yield folder
