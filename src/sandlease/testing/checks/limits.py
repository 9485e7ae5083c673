"""Limits are enforced or refused, and use is measured."""

import contextlib
import re
import time

import pytest

from sandlease import Sandbox
from sandlease.contract import Capability, Provider
from sandlease.errors import LimitReached, NoProviderAvailable, SandboxGone
from sandlease.testing.guest import sh
from sandlease.testing.harness import MIB, Harness, Options, offers, offers_option
from sandlease.testing.inventory import eventually

# Two busy processes, and then the CPU time that they got.
_BURN = """
for _ in 1 2; do (while :; do :; done) & pids="$pids $!"; done
sleep 1; kill $pids; wait; times
"""


class LimitChecks(Harness):
    memory_limit = 64 * MIB
    """A limit that the provider accepts. The guest will try to use it up."""
    disk_limit = 64 * MIB
    """A limit that the provider accepts. The guest will try to use it up."""
    cpu_limit = 0.25
    """A limit that the provider accepts."""

    def test_a_command_over_the_memory_limit_has_a_typed_cause(self, options: Options) -> None:
        if not offers_option(options, Capability.MEMORY, memory=self.memory_limit):
            return
        # `tail` must hold the one endless line that it reads.
        hog = f"head -c {4 * self.memory_limit} /dev/zero | tail -n 1 >/dev/null"
        with Sandbox.ephemeral(**{**options, "memory": self.memory_limit}) as box:
            try:
                result = box.run(hog, timeout=240)
            except SandboxGone:
                pass  # some providers end the whole sandbox
            else:
                assert (result.exit_code, result.out_of_memory) == (137, True)
                assert not box.run("exit 137").out_of_memory
        assert "OUT_OF_MEMORY" in [error.code for error in Sandbox.get(box.id).errors]

    def test_the_process_limit_holds(self, options: Options) -> None:
        if not offers_option(options, Capability.PIDS, pids=40):
            return
        # A shell gives up when a fork fails, and the outer one then needs only builtins.
        script = """
            sh -c 'n=0; while [ $n -lt 100 ]; do sleep 600 & echo $!; n=$((n+1)); done' >started
            n=0; while read -r pid; do kill "$pid"; n=$((n+1)); done <started; echo $n
        """
        with Sandbox.ephemeral(**{**options, "pids": 40}) as box:
            assert 20 <= int(sh(box, script)) <= 60

    def test_a_command_with_no_room_to_start_is_the_sandboxs_error(self, options: Options) -> None:
        if not offers_option(options, Capability.PIDS, pids=16):
            return
        with Sandbox.ephemeral(**{**options, "pids": 16}) as box:
            # Each of these stays, so in the end one finds no place. None forks by itself.
            with pytest.raises(LimitReached) as refusal:
                [box.spawn(["sleep", "600"]) for _ in range(40)]
            assert refusal.value.retryable
            assert "LIMIT_REACHED" in [error.code for error in Sandbox.get(box.id).errors]

    def test_the_disk_limit_holds(self, options: Options) -> None:
        if not offers_option(options, Capability.DISK, disk=self.disk_limit):
            return
        # A provider may learn only from its engine that it can't.
        try:
            box = Sandbox.create(**{**options, "disk": self.disk_limit})
        except NoProviderAvailable as refusal:
            assert "can't enforce disk" in str(refusal)  # noqa: PT017
            return
        with box, contextlib.suppress(SandboxGone):  # some providers stop the whole sandbox
            hog = f"dd if=/dev/zero of=hog bs=1048576 count={4 * self.disk_limit // MIB}"
            assert box.run(hog, timeout=240).exit_code != 0
        assert "DISK_FULL" in [error.code for error in Sandbox.get(box.id).errors]

    def test_the_cpu_limit_holds(self, options: Options) -> None:
        if not offers_option(options, Capability.CPUS, cpus=self.cpu_limit):
            return
        with Sandbox.ephemeral(**{**options, "cpus": self.cpu_limit}) as box:
            began = time.monotonic()
            children = sh(box, _BURN).splitlines()[-1]
            elapsed = time.monotonic() - began
        used = sum(60 * int(m) + float(s) for m, s in re.findall(r"(\d+)m\s*([\d.]+)s", children))
        assert 0 < used <= self.cpu_limit * elapsed * 1.5 + 0.1

    def test_metrics_follow_use(self, provider: Provider, box: Sandbox) -> None:
        if not offers(provider, Capability.METRICS, box.metrics):
            return
        first = box.metrics()
        figures = [first.cpu_seconds, first.memory_bytes, first.disk_bytes]
        assert any(figure is not None for figure in figures)
        assert all(figure is None or figure >= 0 for figure in figures)

        def work_shows() -> bool:
            sh(box, "n=0; while [ $n -lt 20000 ]; do n=$((n+1)); done")
            return (box.metrics().cpu_seconds or 0) > (first.cpu_seconds or 0)

        if first.cpu_seconds is not None:
            eventually(work_shows, "a rise in cpu_seconds")
