"""Imported by the programs that the tests run in the machine, to ask its kernel."""

import contextlib
import json
import os
import random
import time
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def report(**facts):
    print(json.dumps(facts, default=str), flush=True)


def eventually(condition):
    """The condition's first true value, or its last after three minutes."""
    deadline = time.monotonic() + 180
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return value


def marker():
    """A number for `sleep` and `yes` that no other process has."""
    return f"86400.{random.randrange(10**9):09}"


def pids_of(*argv):
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_text() == "\0".join([*argv, ""]):
                found.append(int(pid))
    return found


def start(box, program):
    """Leave it running in the sandbox, and return its pid on the host."""
    number = marker()
    box.run(f"setsid {program} {number} >/dev/null 2>&1 &", check=True)
    (pid,) = eventually(lambda: pids_of(program, number))
    return pid


def cgroup_of(pid):
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def counters(file):
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}


def above(cgroup, name):
    """What this file holds in each cgroup from this one upwards, where it sets a limit."""
    files = (folder / name for folder in (cgroup, *cgroup.parents))
    values = (file.read_text().strip() for file in files if file.exists())
    return [value for value in values if not value.startswith("max")]


def cores_used(cgroup):
    def count(name):
        return counters(cgroup / "cpu.stat").get(name, 0)

    # Until the machine's one processor is free of other work, no quota is reached.
    throttles = count("nr_throttled")
    throttled = eventually(lambda: count("nr_throttled") > throttles)
    began, used = time.monotonic(), count("usage_usec")
    time.sleep(3)
    cores = (count("usage_usec") - used) / 1e6 / (time.monotonic() - began)
    return {"cores": cores, "throttled": throttled}
