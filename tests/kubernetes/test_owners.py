"""Whatever dies, the cluster ends up empty. Only the cluster is asked."""

import os
import signal
import subprocess
import sys
import time
from datetime import datetime

import pytest

from sandlease import Sandbox
from tests.support.kubernetes import job_name, wait_gently

OWNER = """
import sys
from sandlease import Sandbox
box = Sandbox.create(provider="kubernetes", env={"TOKEN": "secret"})
print(box.run(["hostname"]).stdout.rpartition("-")[0], flush=True)
sys.stdin.read()
"""
KINDS = {"jobs", "pods", "secrets", "networkpolicies"}


@pytest.fixture
def start_owner(cluster, home):
    owners = []

    def start(**settings):
        env = os.environ | cluster.environment()
        env |= {f"SANDLEASE_KUBERNETES_{name.upper()}": str(settings[name]) for name in settings}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        owners.append(subprocess.Popen([sys.executable, "-c", OWNER], env=env, text=True, **pipes))
        job = owners[-1].stdout.readline().strip()
        assert kinds_left(cluster, job) == KINDS
        return owners[-1], job

    yield start
    for owner in owners:
        owner.kill()
        owner.communicate()


def kinds_left(cluster, job):
    return {name.partition("/")[0] for name in cluster.everything() if f"/{job}" in name}


def deadline_of(cluster, job):
    found = cluster.call("GET", f"jobs/{job}")
    seconds = found["spec"].get("activeDeadlineSeconds")
    return seconds and datetime.fromisoformat(found["status"]["startTime"]).timestamp() + seconds


def test_a_killed_owner_leaves_no_pod_or_secret(cluster, start_owner):
    owner, job = start_owner()
    owner.kill()
    wait_gently(lambda: not kinds_left(cluster, job), "the warden's clean-up")


def test_the_cluster_cleans_up_by_itself_after_owner_and_warden(cluster, start_owner, home):
    owner, job = start_owner(rolling_deadline=12, keep_finished=1)
    first = deadline_of(cluster, job)
    wait_gently(lambda: deadline_of(cluster, job) > first, "a renewal")

    (lock,) = (home / "wardens").glob("*.lock")
    owner.send_signal(signal.SIGSTOP)  # or it would start another warden
    os.kill(int(lock.read_text().split()[0]), signal.SIGKILL)
    owner.kill()
    deadline = deadline_of(cluster, job)

    wait_gently(lambda: "pods" not in kinds_left(cluster, job), "the pod's removal")
    assert time.time() >= deadline
    wait_gently(lambda: not kinds_left(cluster, job), "the removal of the rest")
    deletes = [request for request in cluster.requests() if request["verb"].startswith("delete")]
    assert job not in str(deletes)


def test_a_persistent_sandbox_has_its_ttl_or_no_deadline(cluster, provider):
    box = Sandbox.create(provider=provider, persistent=True)
    try:
        job = job_name(box)
        assert deadline_of(cluster, job) is None
        box.renew("2h")
        assert 7200 - 120 < deadline_of(cluster, job) - time.time() < 7200 + 120
        box.adopt()
        assert 0 < deadline_of(cluster, job) - time.time() < provider.rolling_deadline + 5
    finally:
        box.destroy()
