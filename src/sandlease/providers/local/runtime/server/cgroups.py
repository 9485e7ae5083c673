"""Memory and CPU limits. Commands join these cgroups, while init and the caller stay outside."""

from __future__ import annotations

import contextlib
import errno
import os

from .. import layout, wire

_PERIOD = 100_000
_CONTROLLERS = {"memory": "memory", "cpus": "cpu"}


def choose(key: str, limits: wire.Message) -> dict[str, str]:
    """Where the cgroup for each limit that is set would go. Nothing is made yet."""
    wanted = [option for option in _CONTROLLERS if limits.get(option)]
    if not wanted:
        return {}
    own = _own_cgroups()
    # A process is in one cgroup of version 2, so that one must have all their controllers.
    unified = {_CONTROLLERS[option] for option in wanted} - set(own)
    chosen = {}
    for option in wanted:
        parent = own.get(_CONTROLLERS[option]) or _delegated(own.get(""), unified)
        if parent is None or not os.access(parent, os.W_OK):
            raise wire.Refusal(
                "Unsupported",
                f"{option} can't be limited, since no cgroup with the {_CONTROLLERS[option]} "
                "controller is delegated to this user. Start the program with "
                "`systemd-run --user --scope -p Delegate=yes`, or as root, or use docker",
            )
        chosen[option] = f"{parent}/sandlease-{key}"
    return chosen


def make(chosen: dict[str, str], limits: wire.Message, joins: list[int], oom: list[int]) -> None:
    """Add the files that a process joins by to `joins`, and the count of kills to `oom`."""
    for path in set(chosen.values()):
        os.mkdir(path)
        # Moving one thread spares the pause of the whole kernel that moving a process takes.
        member_list = "cgroup.procs" if _is_v2(path) else "tasks"
        joins.append(os.open(f"{path}/{member_list}", os.O_WRONLY))
    if path := chosen.get("memory", ""):
        size = limits["memory"]
        if _is_v2(path):
            _set(path, "memory.max", size)
            _set(path, "memory.swap.max", 0, optional=True)
        else:
            _set(path, "memory.limit_in_bytes", size)
            _set(path, "memory.memsw.limit_in_bytes", size, optional=True)
            _set(path, "memory.swappiness", 0)
        events = "memory.events" if _is_v2(path) else "memory.oom_control"
        oom.append(os.open(f"{path}/{events}", os.O_RDONLY))
    if path := chosen.get("cpus", ""):
        quota = round(limits["cpus"] * _PERIOD)
        if _is_v2(path):
            _set(path, "cpu.max", f"{quota} {_PERIOD}")
        else:
            _set(path, "cpu.cfs_period_us", _PERIOD)
            _set(path, "cpu.cfs_quota_us", quota)


def remove(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(path)


def _set(path: str, name: str, value: int | str, optional: bool = False) -> None:
    if optional and not os.path.exists(f"{path}/{name}"):
        return
    try:
        layout.write_text(f"{path}/{name}", str(value))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise wire.Refusal(
            "Unsupported",
            f"the kernel refuses {name}={value}: too small, or above this program's own limit",
        ) from None


def _is_v2(path: str) -> bool:
    return os.path.exists(f"{path}/cgroup.controllers")


def _own_cgroups() -> dict[str, str]:
    """This process's folder for each controller of version 1, and under "" for version 2."""
    member_of: dict[str, str] = {}
    for line in layout.read_text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        member_of |= dict.fromkeys(controllers.split(","), path)
    own = {}
    for line in layout.read_text("/proc/self/mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        fields = line.split()
        root, mount_point = fields[3].rstrip("/"), fields[4]
        for controller in [""] if " - cgroup2 " in line else fields[-1].split(","):
            path = member_of.get(controller, "").rstrip("/")
            if controller in member_of and f"{path}/".startswith(f"{root}/"):
                own[controller] = mount_point + path.removeprefix(root)
    return own


def _delegated(path: str | None, controllers: set[str]) -> str | None:
    """The nearest cgroup of version 2, from ours upwards, whose children get these controllers."""
    while path and _is_v2(path) and os.access(f"{path}/cgroup.procs", os.W_OK):
        if controllers <= set(layout.read_text(f"{path}/cgroup.subtree_control").split()):
            return path
        path = os.path.dirname(path)
    return None
