"""How long a sandbox outlives an owner that is ended in each way."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import scratch_home

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.core.test_owner_death import ENDS, OWNER
from tests.support.faulty import Vendor
from tests.support.machine import Program, running, sandbox_folders, sleeper
from tests.support.waiting import wait_until

ROUNDS = 5


def delays(marker, leftovers):
    """For each of the leftovers, the milliseconds until it was gone in every trial."""
    taken = {name: [] for name in leftovers}
    for end in list(ENDS.values()) * ROUNDS:
        with Program(f"    sys.stderr = None{OWNER}", *marker) as owner:
            owner.line()
            wait_until(lambda: all(left() for left in leftovers.values()), "the start")
            start = time.perf_counter()
            end(owner)
            for name, left in leftovers.items():
                wait_until(lambda left=left: not left(), "the clean-up")
                taken[name].append((time.perf_counter() - start) * 1000)
    for name, times in taken.items():
        print(f"{name:<36} median {statistics.median(times):4.0f} ms, worst {max(times):4.0f} ms")


def main():
    with scratch_home() as home, tempfile.TemporaryDirectory() as root:
        marker = sleeper()
        os.environ["SANDLEASE_PROVIDER"] = "local"
        local = {
            "local: processes": lambda: running(marker),
            "local: files": lambda: sandbox_folders(home),
        }
        delays(marker, local)
        os.environ["SANDLEASE_PROVIDER"] = "tests.support.faulty:FaultyProvider"
        os.environ["SANDLEASE_FAULTY_ROOT"] = root
        delays([], {"by the warden alone": Vendor(root).inventory})


if __name__ == "__main__":
    main()
