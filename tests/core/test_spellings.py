"""Each ordinary way to write an option means what its writer meant."""

import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest

from sandlease import InvalidArgument, Mount, Pool, Port, Sandbox, SetupFailed
from sandlease.model.options import parse_spec

WAYS = [
    ("setup_timeout", 300, ["5 min", "5mins", "5 Minutes", "5\xa0m", "3e2", "0:05:00", "PT5M"]),
    ("setup_timeout", 30, ["30sec", "30 seconds", ".5m", "30_000 ms", Fraction(30)]),
    ("setup_timeout", 7200, ["2 hours", "2hrs", "1 hour and 60 minutes", "1h, 59m 60s"]),
    ("setup_timeout", 604800, ["1w", "7 days"]),
    ("memory", 2 * 10**9, [2e9, "2e9", "2 GB", "2 gigabytes", "2_000_000_000 bytes"]),
    ("disk", 1 << 29, [0.5 * 2**30, ".5g", "512 Mi", "512 mebibytes"]),
    ("cpus", 0.5, ["0.5", " .5 ", "500m", "0.5 cores", Fraction(1, 2)]),
    ("pids", 100, ["100", 100.0, "1e2"]),
    ("cache_setup", True, ["true", "Yes", 1]),
    ("cache_setup", False, ["false", "off", "0"]),
    ("isolation", "gvisor", ["gVisor", " GVISOR"]),
    ("restart", "on-failure", ["on_failure", "On-Failure"]),
    ("restart", "never", ["no"]),
    ("ports", (Port(80),), [80, "80/TCP", " 80", "localhost::80", range(80, 81)]),
    ("mounts", (Mount("/", "/in", False),), ["/:/in:RW", Mount(Path("/"), "/in", False)]),
    ("env", {"A": "8"}, [{"A": 8}, {"A": Path("8")}]),
    ("workdir", "/a\u202fb", ["/a\u202fb/"]),
]


@pytest.mark.parametrize(
    ("option", "meant", "written"),
    [(option, meant, each) for option, meant, ways in WAYS for each in ways],
)
def test_a_way_to_write_an_option(option, meant, written):
    assert getattr(parse_spec({option: written}), option) == meant


@pytest.mark.parametrize(
    ("option", "written"),
    [
        *(
            ("setup_timeout", each)
            for each in ("1:30", "1h30", "1,5h", "1 month", "-5m", "P1M", "")
        ),
        *(("memory", each) for each in ("1,500MB", "2 GBit", float("nan"), float("inf"), 10**400)),
        *(("cpus", each) for each in ("0,5", "nan", "50%", True)),
        *(("pids", each) for each in (1.5, "1k")),
        ("cache_setup", "maybe"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_could_mean_two_things_is_refused(option, written):
    with pytest.raises(InvalidArgument, match=option):
        parse_spec({option: written})


@pytest.mark.parametrize("option", ["memory", "disk"])
@pytest.mark.parametrize("size", [512, "512"])
def test_a_size_that_has_lost_its_unit_is_refused(option, size):
    with pytest.raises(InvalidArgument, match="only 512 bytes: write 512MiB"):
        Sandbox.create(**{option: size})


def test_a_label_holds_any_line_of_text(home):
    labels = {"who": "👩\u200d💻", "auf\u200clage": "10\xa0km", "new": "\U0001fae9"}
    with Sandbox.ephemeral(labels=labels) as box:
        assert [info.id for info in Sandbox.list(labels=labels)] == [box.id]
        ls = [sys.executable, "-m", "sandlease", "ls", "--status", "Running,paused"]
        shown = subprocess.check_output([*ls, "--provider", "Local"], text=True)
    assert all(f"{key}={value}" in shown for key, value in labels.items())


@pytest.mark.parametrize(("value", "reason"), [("a\u202eb", "u202e"), ("a" * 1025, "1,025 char")])
def test_a_refused_label_is_told_why(value, reason):
    with pytest.raises(InvalidArgument, match=reason):
        Sandbox.create(labels={"note": value})


def test_numbers_as_text_in_calls(home):
    pool = Pool.apply("p", size="1", max_size="2", ttl="5 min")
    assert (pool.info.size, pool.info.max_size) == (1, 2)
    with pool.claim(timeout="2 minutes") as box:
        box.files.write("run.sh", "", mode="750")
        assert box.files.stat("run.sh").mode == 0o750
        process = box.spawn(["sleep", "99"])
        process.signal("kill")
        assert process.wait().exit_code == 137


def test_connect_takes_a_setup_timeout():
    with Sandbox.ephemeral() as box, pytest.raises(SetupFailed, match="setup_timeout"):
        Sandbox.connect(box.id, setup="sleep 600", setup_timeout="200 ms")


def test_a_setup_timeout_is_no_part_of_the_cached_setup(home):
    options = {"setup": "od -An -N9 -x /dev/urandom >made", "cache_setup": True}
    with Sandbox.ephemeral(**options) as a, Sandbox.ephemeral(**options, setup_timeout="2h") as b:
        assert a.files.read_text("made") == b.files.read_text("made") != ""
