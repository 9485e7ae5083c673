"""The local provider through the public sync API, beside its baselines.

Run `python benchmarks/local.py`, or name some of: command cli memory bulk limits snapshot.
"""

import contextlib
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil
from measure import medians, one_cycle, report, scratch_home

from sandlease import NoProviderAvailable, Sandbox, Snapshot

DEPENDENCIES = (
    "import anyio.from_thread, anyio._backends._asyncio, click, msgspec, platformdirs, sqlite3"
)
GIB = 1 << 30


def command():
    with Sandbox.ephemeral() as box:
        times = medians(
            500, ours=lambda: box.run(["true"]), plain=lambda: subprocess.run(["true"], check=True)
        )
    report('run(["true"])', times["ours"], "subprocess.run", times["plain"], "2.5x")


def cli():
    """Each run gets a home that has been used before, and whose warden has left."""
    program = [Path(sys.executable).with_name("sandlease"), "run", "--", "true"]
    rounds = 9
    homes = [f"{os.environ['SANDLEASE_HOME']}/cli-{number}" for number in range(rounds)]

    def run(home):
        env = {**os.environ, "SANDLEASE_HOME": home}
        subprocess.run(program, env=env, stdin=subprocess.DEVNULL, check=True)

    def wait_for_warden(home):
        for lock in Path(home).glob("wardens/*.lock"):
            with contextlib.suppress(psutil.NoSuchProcess, ValueError):
                psutil.Process(int(lock.read_text().split()[0])).wait(30)

    for step in (run, wait_for_warden):
        for home in homes:
            step(home)
    times = medians(
        rounds,
        warm_up=0,
        ours=lambda: run(homes.pop()),
        settle=lambda: time.sleep(0.5),  # the warden that it started is still importing
        imports=lambda: subprocess.run([sys.executable, "-c", DEPENDENCIES], check=True),
    )
    what = "sandlease run -- true, no warden running"
    report(what, times["ours"], "importing its dependencies", times["imports"], "2x")


def memory(count=1000):
    def inits():
        return {
            each for each in psutil.process_iter(["name"]) if each.info["name"] == "sandlease-init"
        }

    others = inits()
    with contextlib.ExitStack() as stack:
        before = psutil.virtual_memory().available
        for _ in range(count):
            stack.enter_context(Sandbox.ephemeral()).run(["true"])
        whole = (before - psutil.virtual_memory().available) / count / 1e6
        sizes = []
        for init in inits() - others:
            with contextlib.suppress(psutil.Error):
                sizes.append(init.memory_full_info().pss / 1e6)
    pss = f"{sum(sizes) / len(sizes):9.2f} MB" if sizes else "needs root"
    print(
        f"{f'memory per idle sandbox (PSS), {count} at once':<44} {pss} | "
        f"with the kernel's share {whole:.2f} MB (target: 3 MB)"
    )


def bulk():
    def rate(what, move):
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        move()
        speed = GIB / 1e6 / (time.perf_counter() - start)
        growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000
        print(
            f"{what:<44} {speed:7.0f} MB/s | peak memory +{growth:.0f} MB (target: 300 MB/s, flat)"
        )

    def stdout():
        assert sum(map(len, box.spawn(["cat", "big"]).stdout)) == GIB

    source, copy = (Path(os.environ["SANDLEASE_HOME"], name) for name in ("source", "copy"))
    with source.open("wb") as file:
        file.truncate(GIB)
    with Sandbox.ephemeral() as box:
        rate("1 GiB, upload", lambda: box.files.upload(source, "big"))
        source.unlink()
        rate("1 GiB, download", lambda: box.files.download("big", copy))
        copy.unlink()
        rate("1 GiB, stdout", stdout)


def limits():
    chosen = {"memory": "256MiB", "cpus": 1, "pids": 256}
    try:
        one_cycle(**chosen)
    except NoProviderAvailable as error:
        print(f"limits: not measured ({error})")
        return
    # In runs, since the namespaces that are made ahead have the last create's `pids`.
    times = medians(
        10,
        warm_up=0,
        limited=lambda: [one_cycle(**chosen) for _ in range(10)],
        plain=lambda: [one_cycle() for _ in range(10)],
    )
    what = "a cycle with memory, cpus and pids"
    report(what, times["limited"] / 10, "without limits", times["plain"] / 10)


def snapshot():
    with Sandbox.ephemeral(setup=f"head -c {GIB} /dev/zero >big") as box:
        start = time.perf_counter()
        box.snapshot("large")
        print(f"{'taking a 1 GiB snapshot':<44} {(time.perf_counter() - start) * 1000:9.2f} ms")
    made = []
    times = medians(
        60,
        restored=lambda: made.append(Sandbox.create(snapshot="large")),
        destroy_restored=lambda: made.pop().destroy(),
        plain=lambda: made.append(Sandbox.create()),
        destroy_plain=lambda: made.pop().destroy(),
    )
    Snapshot.delete("large")
    report(
        "create from a 1 GiB snapshot", times["restored"], "plain create", times["plain"], "1.5x"
    )


if __name__ == "__main__":
    os.environ["SANDLEASE_PROVIDER"] = "local"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    usual = [command, cli, memory, bulk, limits, snapshot]
    rows = {row.__name__: row for row in usual}
    with scratch_home():
        for row in [rows[name] for name in sys.argv[1:]] or usual:
            row()
