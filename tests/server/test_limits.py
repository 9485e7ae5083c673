"""Default limits for sandboxes, and a quota for each token."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlease import Sandbox
from tests.local.conftest import refusal
from tests.server.calls import create, listed, ok, refused, run
from tests.support.requirements import require
from tests.support.server import SANDLEASE, Server

MIB, GIB = 1 << 20, 1 << 30
# A host with no cgroups, in a mount namespace of its own.
NO_CGROUPS = ["unshare", "-m", "sh", "-c", 'umount -l /sys/fs/cgroup && exec "$@"', "sh"]


@pytest.fixture
def _cgroups():
    require(refusal(memory="64MiB", cpus=1) is None, "needs a cgroup of its own")


def limits_of(answer):
    return [ok(answer)["options"].get(kind) for kind in ("cpus", "memory", "disk")]


def used(api):
    return {kind: each["used"] for kind, each in ok(api.get("/v1/server"))["quota"].items()}


@pytest.mark.usefixtures("_cgroups")
def test_whatever_names_no_limit_gets_the_defaults(api):
    assert limits_of(api.post("/v1/sandboxes")) == [2, 2 * GIB, 10 * GIB]
    assert limits_of(api.post("/v1/sandboxes", json={"memory": "3GiB"})) == [2, 3 * GIB, 10 * GIB]
    ok(api.put("/v1/pools/p", json={"size": 0, "disk": "1GiB"}))
    assert limits_of(api.post("/v1/pools/p/claims")) == [2, 2 * GIB, GIB]
    assert used(api) == {"sandboxes": 3, "cpus": 6, "memory": 7 * GIB, "disk": 21 * GIB}
    huge = api.post("/v1/sandboxes", json={"memory": "1TiB"})
    assert refused(huge) == (429, "QUOTA_EXCEEDED")
    assert "retryable" not in huge.json()


@pytest.mark.usefixtures("_cgroups")
def test_the_kernel_holds_a_sandbox_to_the_operators_default(tmp_path):
    flags = ["--default-memory", "96MiB", "--default-cpus", "none"]
    with Server(tmp_path, *flags) as server, server.client() as api:
        made = api.post("/v1/sandboxes")
        assert limits_of(made) == [None, 96 * MIB, 10 * GIB]
        hog = run(api, made.json()["id"], [sys.executable, "-c", "b'x' * (300 << 20)"])
        assert hog["out_of_memory"]
        assert "on local has 96 MiB of memory" in server.log.read_text()


def test_a_host_that_cannot_enforce_the_defaults_serves_and_says_so(tmp_path):
    can_hide = subprocess.run([*NO_CGROUPS, "true"], capture_output=True).returncode == 0
    require(can_hide, "needs a mount namespace")
    with Server(tmp_path, wrapper=NO_CGROUPS) as server, server.client() as api:
        assert limits_of(api.post("/v1/sandboxes"))[:2] == [None, None]
        assert "on local has no limit on memory (" in server.log.read_text()
        defaults = {each["option"]: each for each in ok(api.get("/v1/server"))["default_limits"]}
        assert defaults["memory"]["value"] is None
        assert "cgroup" in defaults["memory"]["why_not"]

        # What the operator asked for is never dropped.
        with server.client(server.tokens.create("bounded", max_memory=8 * GIB)) as bounded:
            assert refused(bounded.post("/v1/sandboxes")) == (422, "NO_PROVIDER_AVAILABLE")
        command = [*NO_CGROUPS, *SANDLEASE, "serve", "--port", "0", "--default-memory", "1GiB"]
        done = subprocess.run(command, env=server.env, capture_output=True, text=True, timeout=120)
        assert "no provider can enforce --default-memory" in done.stderr


@pytest.mark.usefixtures("_cgroups")
@pytest.mark.parametrize(("kind", "each"), [("cpus", 0.1), ("memory", GIB), ("disk", GIB)])
def test_a_quota_bounds_the_sum_of_limits_under_a_race_and_through_pools(connect, kind, each):
    api = connect(**{f"max_{kind}": round(3 * each, 1)})
    with ThreadPoolExecutor(6) as threads:
        answers = list(
            threads.map(lambda _: api.post("/v1/sandboxes", json={kind: each}), range(6))
        )
    assert sorted(answer.status_code for answer in answers) == [201] * 3 + [429] * 3
    assert f"--max-{kind}" in max(answers, key=lambda answer: answer.status_code).text

    ok(api.delete(f"/v1/sandboxes/{listed(api)[0]['id']}"))
    assert api.put("/v1/pools/p", json={kind: each, "size": 2}).status_code == 429
    ok(api.put("/v1/pools/p", json={kind: 2 * each, "size": 0}))
    assert refused(api.post("/v1/pools/p/claims")) == (429, "QUOTA_EXCEEDED")
    create(api, **{kind: each})


def test_snapshots_count_toward_the_disk_quota(connect):
    api = connect(max_disk=40 * MIB)
    create(api, name="a", disk="32MiB", setup="head -c 5000000 /dev/urandom >file")
    ok(api.post("/v1/sandboxes/a/snapshots", json={"name": "one"}))
    for route, body in (("snapshots", {"name": "two"}), ("fork-points", {})):
        assert refused(api.post(f"/v1/sandboxes/a/{route}", json=body)) == (429, "QUOTA_EXCEEDED")
    ok(api.delete("/v1/snapshots/one"))
    assert used(api)["disk"] == 32 * MIB


def test_a_quota_is_given_on_the_command_line_and_remote_passes_disk_on(server):
    flags = ["--max-cpus", "2.5", "--max-memory", "8GiB", "--max-disk", "1GiB"]
    secret = server.cli("token", "create", "frugal", *flags).strip()
    assert "2.5 cpus, 8 GiB of memory, 1 GiB of disk" in server.cli("token", "ls")
    with server.client(secret) as api:
        quota = ok(api.get("/v1/server"))["quota"]
    assert [quota[kind]["most"] for kind in ("cpus", "memory", "disk")] == [2.5, 8 * GIB, GIB]

    with server.client() as api:
        before = used(api)["disk"]
        with Sandbox.ephemeral(provider=server.provider(), disk="64MiB"):
            assert used(api)["disk"] - before == 64 * MIB


def test_snapshots_take_no_sandboxes_away_from_a_token_with_the_default_quota(connect):
    api = connect(max_sandboxes=2)
    create(api, name="a", setup="head -c 5000000 /dev/urandom >file")
    point = ok(api.post("/v1/sandboxes/a/fork-points", json={}))
    create(api, name="b", snapshot=point["name"])
    ok(api.post("/v1/sandboxes/b/snapshots", json={"name": "one"}))
