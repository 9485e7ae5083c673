import json

import pytest

from tests.integrations.builder import give_a_builder
from tests.integrations.frameworks import documented
from tests.support.images import busybox_layer, file, layer, write_archive
from tests.support.registry import Registry, http_server

FRAMEWORK = "harbor"
BASE = "localhost/base:test"


@pytest.fixture
def archive(tmp_path):
    """BusyBox standing in for bash, since each build on Debian would copy 230 MB."""
    bash = layer({"bin/bash": file('#!/bin/sh\nexec sh "$@"\n', mode=0o755)})
    return write_archive(tmp_path / "base.tar", [busybox_layer(), bash], tag=BASE)


def write_task(framework, name, config, solution, check, environment):
    verdict = f"if {check}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
    files = {
        "task.toml": f'version = "1.0"\n{config}',
        "instruction.md": "Do what the solution does.\n",
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": f"#!/bin/bash\n{verdict}\n",
    } | {f"environment/{path}": text for path, text in environment.items()}
    framework.write({f"tasks/{name}/{path}": text for path, text in files.items()})


def run_trials(framework):
    """Each task's reward, or what its trial raised."""
    framework.run(documented("harbor run"))
    outcomes = {}
    for path in framework.folder.glob("jobs/*/*/result.json"):
        trial = json.loads(path.read_text())
        failure = trial["exception_info"]
        outcomes[trial["task_name"]] = (
            f"{failure['exception_type']}: {failure['exception_message']}"
            if failure
            else trial["verifier_result"]["rewards"]["reward"]
        )
    return outcomes


def test_the_oracle_earns_its_reward_only_with_the_right_dockerfile(framework, archive):
    give_a_builder(framework, archive)
    dockerfile = (
        f"FROM {BASE}\nCOPY numbers /data/\nRUN sort -n /data/numbers > /data/sorted\n"
        "RUN mkdir /app && chown app /app\nENV PICK=2\nWORKDIR /app\nUSER app\n"
    )
    config = '[environment]\ncpus = 1\nmemory_mb = 512\nenv = { UNIT = "kg" }\n'
    solution = 'echo "$(sed -n ${PICK}p /data/sorted) $UNIT $(whoami)" > answer'
    check = 'grep -qx "20 kg app" /app/answer'
    for name, recipe in {
        "right": dockerfile,
        "altered": dockerfile.replace("PICK=2", "PICK=1"),
        "broken": f"FROM {BASE}\nCOPY absent /\n",
    }.items():
        environment = {"Dockerfile": recipe, "numbers": "30\n10\n20\n"}
        write_task(framework, name, config, solution, check, environment)

    outcomes = run_trials(framework)
    assert (outcomes["right"], outcomes["altered"]) == (1.0, 0.0), outcomes
    assert outcomes["broken"].startswith("SandboxBuildFailedError")
    assert "absent" in outcomes["broken"]


def test_a_prebuilt_image_gets_each_phases_network(framework, archive, tmp_path):
    visits = []

    def respond(request):
        visits.append(request.path)
        return 200, {}, b"served"

    with (
        framework.namespaces.network(),
        Registry(tmp_path / "registry") as registry,
        http_server(respond) as site,
    ):
        config = f"""
            [environment]
            docker_image = "{registry.push(archive, "task:1")}"
            network_mode = "no-network"
            workdir = "/app"
            [agent]
            network_mode = "allowlist"
            allowed_hosts = ["127.0.0.1"]
        """
        solution = f"wget -O fetched http://{site}/$(cat page)"
        check = f"grep -q served /app/fetched && ! wget http://{site}/verifier"
        write_task(framework, "phases", config, solution, check, {"page": "agent"})
        assert run_trials(framework) == {"phases": 1.0}
    assert visits == ["/agent"]
