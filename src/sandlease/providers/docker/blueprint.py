"""From a spec to a container's configuration, or to the reason why the engine can't enforce it."""

from sandlease.contract import Request, Spec
from sandlease.contract.shell import SUPERVISOR_PROCESSES
from sandlease.errors import Unsupported
from sandlease.providers.docker import names
from sandlease.providers.docker.engine import Engine, Json

DEFAULT_WORKDIR = "/workspace"
RUN_FOLDER = "/run/sandlease"
ORDERS = "/.sandlease-order-"
STOPPED_EXIT_CODE = 143
GVISOR_KEEPS_FILES = "gVisor keeps a sandbox's files where the engine can't save them"

_DEFAULT_PIDS = 4096
_SMALLEST_MEMORY = 6 << 20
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


def workdir_of(spec: Spec, image: Json) -> str:
    own = image["Config"].get("WorkingDir")
    return spec.workdir or (own if own and own != "/" else DEFAULT_WORKDIR)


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
        "Labels": names.labels(request.ref)
        | {names.IMAGE_USER: image["Config"].get("User", ""), names.ISOLATION: spec.isolation},
        "Entrypoint": ["/bin/sh"],
        "Cmd": ["-c", _INIT],
        "User": "0:0",
        "WorkingDir": workdir_of(spec, image),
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


def refuse_the_unenforceable(spec: Spec, engine: Engine, info: Json, gvisor_runtime: str) -> None:
    """Engines drop a limit that they can't enforce, with no more than a warning."""
    if info.get("OSType") != "linux":
        raise Unsupported("the engine runs Windows containers: switch it to Linux containers")
    for option, feature in (
        ("memory", "MemoryLimit"),
        ("cpus", "CpuCfsQuota"),
        ("pids", "PidsLimit"),
    ):
        if getattr(spec, option) and (not info.get(feature) or info.get("CgroupDriver") == "none"):
            raise Unsupported(
                f"the engine can't enforce {option}: give it that cgroup controller (a rootless "
                f"engine needs cgroup v2 and systemd's delegation), or leave {option} out"
            )
    if spec.memory and spec.memory < _SMALLEST_MEMORY:
        raise Unsupported("the engine's smallest memory limit is 6 MiB")
    if spec.cpus and spec.cpus < 0.01:
        raise Unsupported("the engine's smallest cpus limit is 0.01")
    if spec.mounts and not engine.endpoint.socket:
        raise Unsupported(
            f"mounts need an engine on this machine, and {engine.endpoint.url} may be on another: "
            "upload the files, or use a drive"
        )
    if spec.isolation == "gvisor":
        _require_gvisor(engine, info, gvisor_runtime)
    on_gvisor = spec.isolation == "gvisor" or "runsc" in info.get("DefaultRuntime", "")
    if on_gvisor and spec.pids:
        raise Unsupported("gVisor can't enforce pids: limit memory instead")
    if on_gvisor and (spec.restart != "never" or spec.cache_setup):
        raise Unsupported(f"{GVISOR_KEEPS_FILES}, so leave out restart and cache_setup")
    has_seccomp = any("seccomp" in option for option in info.get("SecurityOptions") or ())
    if writes_to_host(spec) and (on_gvisor or not has_seccomp):
        raise Unsupported(
            "writable mounts need seccomp, which gVisor and some engines lack, to keep the guest "
            "from leaving a setuid-root file on the host: download the results, or use a drive"
        )


def _require_gvisor(engine: Engine, info: Json, runtime: str) -> None:
    if engine.is_podman and info.get("DefaultRuntime") != runtime:
        raise Unsupported(
            'isolation="gvisor" can\'t be had from this Podman, whose API ignores the choice of '
            f"runtime: make {runtime} its default in containers.conf, or use Docker"
        )
    if runtime not in (info.get("Runtimes") or ()):
        raise Unsupported(
            f'isolation="gvisor" needs a runtime named {runtime}, which the engine lacks: run '
            "`runsc install`, or name yours in the setting gvisor_runtime"
        )
