"""From a spec to a container's configuration."""

from sandlease.contract import Request, Spec
from sandlease.contract.common.workdir import choose_workdir
from sandlease.contract.shell import SUPERVISOR_PROCESSES
from sandlease.providers.docker import names
from sandlease.providers.docker.engine import Json

RUN_FOLDER = "/run/sandlease"
ORDERS = "/.sandlease-order-"
STOPPED_EXIT_CODE = 143
GVISOR_KEEPS_FILES = "gVisor keeps a sandbox's files where the engine can't save them"

_DEFAULT_PIDS = 4096
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID"]

# The image's shell is the init: as pid 1 no guest can kill it, and it reaps orphans while it waits
# for a child that only ever stops itself, which needs no `sleep`. It is stopped by SIGPWR (30),
# which nobody sends by accident, and on SIGUSR1 it runs the orders that `Container` has left.
_INIT = f"""
trap 'exit {STOPPED_EXIT_CODE}' 30
trap 'for order in {ORDERS}*; do [ -s "$order" ] && . "$order"; done' USR1
idle=none
while :; do
    if [ ! -e /proc/$idle ]; then
        while read -r self _ </proc/self/stat; do kill -STOP "$self"; done &
        idle=$!
    fi
    wait "$idle"
done 2>/dev/null
"""
_INIT_PROCESSES = 2


def command_of(image: Json) -> tuple[str, ...]:
    config = image["Config"]
    return (*(config.get("Entrypoint") or ()), *(config.get("Cmd") or ()))


def writes_to_host(spec: Spec) -> bool:
    return any(not mount.read_only for mount in spec.mounts)


def configure(request: Request, image: Json, info: Json) -> Json:
    """A container with no network. The spec's `env` stays out, and so out of snapshots."""
    spec = request.spec
    host: Json = {
        "NetworkMode": "none",
        "CapDrop": ["ALL"],
        "CapAdd": _CAPABILITIES,
        "SecurityOpt": ["no-new-privileges"],
        "Init": False,
        "LogConfig": {"Type": "none"},
        "Tmpfs": {RUN_FOLDER: "mode=755,size=16m"},
        "Mounts": [bind(mount.source, mount.target, mount.read_only) for mount in spec.mounts],
    }
    if spec.memory:
        host |= {"Memory": spec.memory, "MemorySwap": spec.memory}
    if spec.cpus:
        host |= {"CpuPeriod": 100_000, "CpuQuota": round(spec.cpus * 100_000)}
    if info.get("PidsLimit"):
        host["PidsLimit"] = (spec.pids or _DEFAULT_PIDS) + _INIT_PROCESSES + SUPERVISOR_PROCESSES
    return {
        "Image": image["Id"],
        "Labels": names.LABELS.of(request.ref)
        | {names.IMAGE_USER: image["Config"].get("User", ""), names.ISOLATION: spec.isolation},
        "Entrypoint": ["/bin/sh"],
        "Cmd": ["-c", _INIT],
        "User": "0:0",
        "WorkingDir": choose_workdir(spec, image["Config"].get("WorkingDir")),
        "StopSignal": "30",
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": host,
    }


def bind(source: str, target: str, read_only: bool) -> Json:
    # Before Docker 25, what is mounted below a read-only mount would stay writable.
    return {
        "Type": "bind",
        "Source": source,
        "Target": target,
        "ReadOnly": read_only,
        "BindOptions": {"NonRecursive": True},
    }
