import os
import runpy
from pathlib import Path

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandbox,
)

from sandlease import Image, Sandbox, Snapshot, Unsupported
from sandlease.integrations.inspect import SandleaseConfig, SandleaseEnvironment
from sandlease.integrations.inspect.config import options_of

pytestmark = pytest.mark.anyio

WITHOUT_SNAPSHOTS = """
from sandlease.contract import Capability
from sandlease.providers.local import LocalProvider

class Plain(LocalProvider):
    capabilities = LocalProvider.capabilities - {Capability.SNAPSHOTS}
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def environment():
    environments = await SandleaseEnvironment.sample_init("cases", os.environ["BUSYBOX"], {})
    yield environments["default"]
    await SandleaseEnvironment.sample_cleanup("cases", None, environments, False)


def evaluate(spec, act, samples=1):
    """`act` gets the sample's sandbox, and returns the answer."""

    @solver
    def acting():
        async def solve(state, generate):
            state.output.completion = await act(sandbox())
            return state

        return solve

    dataset = [Sample("?", target="yes") for _ in range(samples)]
    task = inspect_ai.Task(dataset, solver=acting(), scorer=includes(), sandbox=spec)
    (log,) = inspect_ai.eval(task, model="mockllm/model", display="none")
    return log


def test_setup_runs_once_and_samples_share_nothing_after_it():
    spec = runpy.run_path("example.py")["SANDBOX"]
    snapshots = list(Snapshot.list())

    async def act(box):
        return (await box.exec(["sh", "-c", "echo mine >> prepared; cat prepared"])).stdout

    log = evaluate(spec, act, samples=12)
    assert len(log.samples) == 12
    (answer,) = {sample.output.completion for sample in log.samples}
    stamp, mine = answer.split()
    assert (stamp.isdecimal(), mine) == (True, "mine")
    assert read_eval_log(log.location).eval.sandbox == spec
    assert not list(Sandbox.list())
    assert list(Snapshot.list()) == snapshots


def test_a_provider_without_snapshots_sets_up_each_sample():
    Path("plain.py").write_text(WITHOUT_SNAPSHOTS)
    config = SandleaseConfig(provider="plain:Plain", setup="date +%s%N > prepared")
    spec = SandboxEnvironmentSpec("sandlease", config)
    log = evaluate(spec, lambda box: box.read_file("prepared"), samples=2)
    assert len({int(sample.output.completion) for sample in log.samples}) == 2


def test_inspects_own_tools_are_injected_and_run():
    async def act(box):
        return (await box.exec_remote(["whoami"], stream=False)).stdout

    config = SandleaseConfig(image=os.environ["DEBIAN"], user="app")
    (sample,) = evaluate(SandboxEnvironmentSpec("sandlease", config), act).samples
    assert sample.output.completion == "app\n", sample.error


def test_a_failed_setup_fails_the_task_with_its_output():
    spec = SandboxEnvironmentSpec("sandlease", SandleaseConfig(setup="echo no such thing; false"))
    log = evaluate(spec, act=None)
    assert (log.status, log.samples or []) == ("error", [])
    assert "no such thing" in log.error.message
    assert not list(Sandbox.list())


def test_a_dead_sandbox_makes_its_sample_an_error_and_not_a_wrong_answer():
    async def act(box):
        await box.as_type(SandleaseEnvironment).sandbox.destroy()
        return (await box.exec(["true"])).stdout

    (sample,) = evaluate("sandlease", act).samples
    assert not sample.scores
    assert "SandboxUnavailableError" in sample.error.message


async def test_files_of_a_dead_sandbox_are_unavailable(environment):
    await environment.sandbox.destroy()
    with pytest.raises(SandboxUnavailableError, match="SANDBOX_GONE"):
        await environment.read_file("/etc/passwd")
    with pytest.raises(SandboxUnavailableError, match="SANDBOX_GONE"):
        await environment.write_file("x", "")


async def test_a_timeout_is_classified_and_kills_a_detached_child(environment):
    with pytest.raises(SandboxTimeoutError) as raised:
        await environment.exec(["sh", "-c", "setsid sleep 600 & echo so far; wait"], timeout=2)
    assert (raised.value.reason, raised.value.truncated_output) == ("command", "so far\n")
    assert (await environment.exec(["pidof", "sleep"])).returncode == 1


async def test_an_unknown_user_is_unsupported(environment):
    with pytest.raises(SandboxUserUnsupportedError, match="stranger"):
        await environment.read_file("/etc/passwd", user="stranger")


async def test_a_models_mistakes_dont_end_the_sample(environment):
    assert "NUL" in (await environment.exec(["echo", "\0"])).stderr
    assert (await environment.exec(["sh", "-c", "/etc/passwd"])).returncode == 126
    with pytest.raises(FileNotFoundError):
        await environment.read_file("")
    with pytest.raises(OutputLimitExceededError):
        await environment.read_file("/dev/zero")
    await environment.exec(["mkfifo", "/tmp/fifo"])
    with pytest.raises(PermissionError, match="not a regular file"):
        await environment.read_file("/tmp/fifo")


async def test_the_connection_is_a_shell_command(environment):
    command = (await environment.connection(user="app")).command
    assert command == f"sandlease shell --user app {environment.sandbox.id}"


def compose(folder, service):
    (folder / "compose.yaml").write_text(f"services:\n  default: {{{service}}}\n")
    return str(folder / "compose.yaml")


def test_a_compose_service_becomes_the_sandbox(tmp_path):
    service = "user: nobody, working_dir: /srv, environment: [WORD=yes], network_mode: none"
    idle = "command: tail -f /dev/null, init: true, x-local: true"

    async def act(box):
        return (await box.exec(["sh", "-c", "echo $WORD $PWD $(whoami) $http_proxy"])).stdout

    config = compose(tmp_path, f"{service}, {idle}")
    (sample,) = evaluate(("sandlease", config), act).samples
    assert sample.output.completion == "yes /srv nobody\n"


def test_a_compose_build_starts_at_its_file_and_the_network_is_public(tmp_path):
    options = options_of(compose(tmp_path, "build: app, mem_limit: 1gb"))
    assert options["image"] == Image.from_context(tmp_path / "app")
    assert (options["network"], options["memory"]) == ("public", "1g")


@pytest.mark.parametrize(
    ("service", "named"),
    [
        ("volumes: ['a:/a'], privileged: true", "privileged, volumes"),
        ("command: serve", "command"),
        ("network_mode: host", "network_mode"),
        ("image: '${SAMPLE_METADATA_IMAGE}'", "variable in image"),
        ("}\n  second: {", "2 services"),
        ("}\nnetworks:\n  default: {internal: true", "default network"),
    ],
)
def test_the_rest_of_compose_is_refused_by_name(tmp_path, service, named):
    with pytest.raises(Unsupported, match=named):
        options_of(compose(tmp_path, service))
