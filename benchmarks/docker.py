"""Our Docker provider beside the bare Engine API, and a local snapshot beside `docker commit`.

Run `python benchmarks/docker.py` as root. It starts a dockerd in namespaces of its own.
"""

import contextlib
import itertools
import sys
import time
from pathlib import Path

import bare_docker
from measure import medians, one_cycle, report, scratch_home

sys.path.insert(0, str(Path(__file__).parents[1]))

from sandlease import Sandbox, Snapshot
from sandlease.testing.owner import other_process
from tests.support.docker import running_dockerd
from tests.support.images import BUSYBOX, DEBIAN, busybox_archive, debian_archive
from tests.support.waiting import wait_until

CHANGES = (
    "mkdir /data; head -c 50000000 /dev/urandom >/data/big; "
    "for n in $(seq 1000); do echo $n >/data/$n; done"
)


def cycles(engine, size, name):
    provider = engine.provider()
    times = medians(
        15,
        warm_up=2,
        bare=lambda: bare_docker.cycle(engine.api, name),
        ours=lambda: one_cycle(provider=provider, image=name),
    )
    what = f"create + true + destroy, {size}"
    report(f"docker: {what}", times["ours"], "bare Engine API", times["bare"], "1.25x")


def command(engine):
    container = bare_docker.start(engine.api, BUSYBOX)
    with Sandbox.ephemeral(provider=engine.provider(), image=BUSYBOX) as box:
        times = medians(
            40,
            ours=lambda: box.run(["true"]),
            bare=lambda: bare_docker.run(engine.api, container, "true"),
        )
    bare_docker.remove(engine.api, container)
    report('docker: run(["true"])', times["ours"], "bare Engine API", times["bare"])


def killed_owner(engine, rounds=5):
    seconds = []
    for _ in range(rounds):
        with other_process(engine.provider(), {"image": BUSYBOX}) as owner:
            began = time.perf_counter()
            owner.kill()
            wait_until(lambda: not engine.containers(), "the container's removal")
            seconds.append(time.perf_counter() - began)
    what = "SIGKILLed owner's container gone, slowest"
    report(what, max(seconds) * 1000, "the promise", 2000, "1x or less")


def snapshots(engine, rounds=5):
    """Each snapshot is of a sandbox of its own, so that all of the changes are new to it."""
    with contextlib.ExitStack() as stack:
        options = {"provider": "local", "image": busybox_archive(), "setup": CHANGES}
        boxes = [stack.enter_context(Sandbox.ephemeral(**options)) for _ in range(rounds + 1)]
        containers = [bare_docker.start(engine.api, BUSYBOX) for _ in boxes]
        for container in containers:
            bare_docker.run(engine.api, container, "sh", "-c", CHANGES)
        numbers = itertools.count()
        times = medians(
            rounds,
            warm_up=1,
            local=lambda: boxes.pop().snapshot(f"bench-{next(numbers)}"),
            commit=lambda: engine.api.post(
                f"/commit?container={containers.pop()}"
            ).raise_for_status(),
        )
    for snapshot in list(Snapshot.list()):
        Snapshot.delete(snapshot.name)
    what = "docker commit, 50 MB and 1,000 files"
    report(what, times["commit"], "local snapshot", times["local"], "5x or more")


if __name__ == "__main__":
    with scratch_home(), running_dockerd() as dockerd:
        dockerd.load(debian_archive())
        # This keeps the warden from leaving, and starting again, between slow rounds.
        with Sandbox.ephemeral(provider=dockerd.provider(), image=BUSYBOX):
            cycles(dockerd, "BusyBox", BUSYBOX)
            cycles(dockerd, "Debian", DEBIAN)
        command(dockerd)
        killed_owner(dockerd)
        snapshots(dockerd)
