"""Create, `true` and destroy on `local`, beside bubblewrap, sandlock and Docker in one run.

Run `python benchmarks/peers.py [CHART.svg]` as root. It starts a dockerd in namespaces of its own.
"""

import contextlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import bare_docker
from measure import medians, one_cycle, scratch_home

sys.path.insert(0, str(Path(__file__).parents[1]))

from sandlease import Sandbox
from tests.support.docker import running_dockerd
from tests.support.images import BUSYBOX, busybox_archive

BWRAP = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc true".split()  # noqa: SIM905
OURS = "Sandlease, host's tools"
BLOCKS = 5
SANDLOCK = """
import os, sys, sandlock
readable = list(filter(os.path.exists, ("/usr", "/bin", "/lib", "/lib64", "/etc")))
for _ in sys.stdin:
    print(sandlock.Sandbox(fs_readable=readable).run(["true"]).success, flush=True)
"""


@contextlib.contextmanager
def sandlock():
    """In a process of its own: it forks its caller, and one as large as this would slow it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SANDLOCK], **pipes) as child:

        def cycle():
            print(file=child.stdin, flush=True)
            assert child.stdout.readline() == "True\n"

        yield cycle


def after_a_rest(cycle, count):
    return medians(count, rest=0.05, cycle=cycle)["cycle"]


def back_to_back(cycle, count):
    """The mean of an unbroken run, which pays for whatever is prepared ahead of a request."""
    return medians(1, warm_up=0, run=lambda: [cycle() for _ in range(count)])["run"] / count


def measure(contenders):
    """In alternating blocks, since namespaces are prepared for the shape of the last create."""
    blocks = {name: [] for name in contenders}
    for _ in range(BLOCKS):
        for name, (cycle, count) in contenders.items():
            blocks[name].append((after_a_rest(cycle, count), back_to_back(cycle, 2 * count)))
    return {
        name: [sorted(column)[BLOCKS // 2] for column in zip(*rows, strict=True)]
        for name, rows in blocks.items()
    }


def draw(times, path):
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "sandlease"}
    figure, axes = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
    names = sorted(times, key=times.get)
    # Docker's bars run off the edge, or the others could not be told apart.
    edge = 1.5 * max(times[names[-2]])
    series = (("after a rest", "#1f5fa8"), ("back to back", "#9dbfe3"))
    for column, (label, colour) in enumerate(series):
        values = [times[name][column] for name in names]
        rows = [row + 0.38 * (column - 0.5) for row in range(len(names))]
        bars = axes.barh(rows, [min(each, edge) for each in values], 0.36, label=label, fc=colour)
        texts = [f"{each:.1f}" if each < edge else f"⋯ {each:.0f}" for each in values]
        axes.bar_label(bars, texts, padding=3)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, edge * 1.12), xlabel="Create, true and destroy, in ms (less is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    local = partial(one_cycle, provider="local")
    # The idle sandbox keeps the warden from leaving, and starting again, between blocks.
    with (
        scratch_home(),
        running_dockerd() as dockerd,
        sandlock() as sandlock_cycle,
        Sandbox.ephemeral(provider="local"),
    ):
        times = measure(
            {
                OURS: (local, 25),
                "bubblewrap": (partial(subprocess.run, BWRAP, check=True), 25),
                "sandlock": (sandlock_cycle, 25),
                "Sandlease, BusyBox image": (partial(local, image=busybox_archive()), 25),
                "Docker, BusyBox image": (partial(bare_docker.cycle, dockerd.api, BUSYBOX), 3),
            }
        )
    print(f"{'':26} {'after a rest':>12} {'ours / it':>10} {'back to back':>14} {'ours / it':>10}")
    for name, (rested, unbroken) in times.items():
        print(
            f"{name:26} {rested:9.2f} ms {times[OURS][0] / rested:9.2f}x "
            f"{unbroken:11.2f} ms {times[OURS][1] / unbroken:9.2f}x"
        )
    for chart in sys.argv[1:]:
        draw(times, chart)
