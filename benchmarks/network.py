"""A download through a sandbox's proxy, beside the same download made directly on the host."""

import subprocess
import sys
from pathlib import Path

from measure import medians, report, scratch_home

from sandlease import Sandbox

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.servers import Site

MEBIBYTES = 512
REQUESTS = 500


def compare(box, rounds, *arguments):
    curl = ["curl", "--silent", "--fail", "--output", "/dev/null", *arguments]
    return medians(
        rounds,
        warm_up=1,
        direct=lambda: subprocess.run([*curl, "--noproxy", "*"], check=True),
        plain=lambda: box.run(curl, check=True),
        tunnel=lambda: box.run([*curl, "--proxytunnel"], check=True),
    )


def main():
    with scratch_home() as home, Site(home) as site:
        rule = f"127.0.0.1:{site.port}"
        ways = {"plain": "plain HTTP", "tunnel": "a CONNECT tunnel"}
        with Sandbox.ephemeral(provider="local", network=[rule]) as box:
            times = compare(box, 7, f"http://{rule}/zeros/{MEBIBYTES}")
            for way, name in ways.items():
                speed = (MEBIBYTES << 20) / times[way] / 1000
                what = f"{MEBIBYTES} MiB by {name}: {speed:.0f} MB/s"
                report(what, times[way], "direct, on the host", times["direct"], "200 MB/s")

            times = compare(box, 7, f"http://{rule}/zeros/0?[1-{REQUESTS}]")
            for way, name in ways.items():
                what = f"{REQUESTS} small requests by {name}"
                report(what, times[way], "direct, on the host", times["direct"])

        times = medians(
            40,
            listed=lambda: Sandbox.create(provider="local", network=[rule]).destroy(),
            none=lambda: Sandbox.create(provider="local").destroy(),
        )
        report("create + destroy with an allow-list", times["listed"], "no network", times["none"])


if __name__ == "__main__":
    main()
