"""Under systemd, our processes leave the caller's unit for a scope that has the same limits.

In that unit they would end with it, a guest that ran out of memory would stop it, and nobody but
systemd may make cgroups. All the programs of one unit share one scope, so that starting more of
them gains nothing.
"""

import os
import re
import shlex
import subprocess
import time
import zlib
from pathlib import Path, PurePosixPath

# The scope is in the unit's slice, so the slice's own limits need no copy.
_LIMITS = """
    MemoryMax MemoryHigh MemorySwapMax TasksMax CPUQuotaPerSecUSec CPUWeight AllowedCPUs
    AllowedMemoryNodes IOWeight IOReadBandwidthMax IOWriteBandwidthMax IOReadIOPSMax IOWriteIOPSMax
    IPAddressAllow IPAddressDeny DevicePolicy DeviceAllow
"""
_LEAF = "sandlease/main"
"""Where `local` moves a cgroup's processes, once it has sandboxes with limits in it."""
_SYSTEMD, _MANAGER = "org.freedesktop.systemd1", "/org/freedesktop/systemd1"
_PATH = "/usr/bin:/bin:/run/current-system/sw/bin"
_PATIENCE = 25.0
_STAY_WHILE_IT_EXISTS = f'(while sleep {_PATIENCE:.0f} && [ -d "$1" ]; do :; done) &'


class NoScope(Exception):
    """The process is still in a cgroup that systemd manages."""


def enter(pid: int) -> None:
    """Move this process or a child of it, unless its cgroup is already ours to divide."""
    if not os.path.isdir("/run/systemd/system"):
        return
    try:
        _enter(pid)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoScope(str(error)) from None


def _enter(pid: int) -> None:
    unit, uid = _cgroup_of(pid), os.geteuid()
    kind = unit.suffix if unit.name else ".slice"
    if kind not in (".service", ".scope", ".slice"):
        return
    # A user's manager can't hold a process to the limits of a slice outside that user's.
    login = next((each for each in unit.parents if each.name == f"user-{uid}.slice"), None)
    if uid and not login:
        return
    manager = re.search(r"/user@(\d+)\.service/", str(unit))
    ask = ["get-property", _SYSTEMD, f"{_MANAGER}/unit/self", f"{_SYSTEMD}{kind.title()}"]
    delegated, *values = _busctl(manager and int(manager[1]), *ask, "Delegate", *_LIMITS.split())
    if delegated == "b true":
        return

    if not uid:
        parent = PurePosixPath(str(unit)[: manager.start()]) if manager else unit.parent
    else:
        parent = unit.parent if manager else unit.parent / f"user@{uid}.service/app.slice"
    label = re.sub(r"\W", "-", unit.stem, flags=re.ASCII)[:100]
    scope = parent / f"sandlease-{label}-{zlib.crc32(repr((str(unit), values)).encode()):08x}.scope"
    properties = dict(zip(_LIMITS.split(), values, strict=True)) | {
        "Description": 's "Sandlease\'s warden and sandboxes"',
        "Slice": shlex.join(["s", parent.name if parent.suffix == ".slice" else "-.slice"]),
        "Delegate": "b true",
        "CollectMode": "s inactive-or-failed",
        "PIDs": f"au 1 {pid}",
    }
    if _start_or_join(scope, pid, properties) and uid and not manager:
        _keep_manager_running(scope)


def _start_or_join(scope: PurePosixPath, pid: int, properties: dict[str, str]) -> bool:
    """Return whether we started it. Others may be starting, dividing or emptying it meanwhile."""
    folder, bus = _folder(scope), os.geteuid() or None
    call = ["call", _SYSTEMD, _MANAGER, f"{_SYSTEMD}.Manager"]
    words = [word for name, value in properties.items() for word in (name, *shlex.split(value))]
    start = ["StartTransientUnit", "ssa(sv)a(sa(sv))", scope.name, "fail"]
    started = False
    deadline, pause = time.monotonic() + _PATIENCE, 0.001
    while not _cgroup_of(pid).is_relative_to(scope):
        if time.monotonic() > deadline:
            raise NoScope(f"{scope.name} didn't start")
        time.sleep(pause := pause * 1.5)
        if started:  # systemd answers before it moves the process
            continue
        exists, leaf = folder.is_dir(), f"/{_LEAF}" if (folder / _LEAF).is_dir() else ""
        try:
            if exists:
                _busctl(bus, *call, "AttachProcessesToUnit", "ssau", scope.name, leaf, 1, pid)
            else:
                _busctl(bus, *call, *start, len(properties), *words, 0)
                started = True
        except NoScope as error:
            if pause > 1 or not (exists or "already" in str(error)):
                raise
    return started


def _keep_manager_running(scope: PurePosixPath) -> None:
    """A user's manager stops with their last session, and a session lasts while it has a process.

    Where logind kills such processes, only `loginctl enable-linger` keeps the scope.
    """
    subprocess.run(
        ["/bin/sh", "-c", _STAY_WHILE_IT_EXISTS, "sandlease-session", _folder(scope)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PATH": _PATH},
        start_new_session=True,
    )


def _busctl(uid: int | None, *arguments: object) -> list[str]:
    """Ask that user's manager, or the system's."""
    bus = "--system" if uid is None else f"--address=unix:path=/run/user/{uid}/bus"
    result = subprocess.run(
        ["busctl", bus, "--allow-interactive-authorization=no", "--", *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env={"PATH": _PATH},
        user=uid if uid != os.geteuid() else None,  # a user's bus doesn't let even root in
        timeout=_PATIENCE,
    )
    if result.returncode:
        raise NoScope(result.stderr.strip().rstrip("."))
    return result.stdout.splitlines()


def _cgroup_of(pid: int) -> PurePosixPath:
    """In the hierarchy that systemd tracks units by, which on version 1 has its name."""
    lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    return PurePosixPath(paths.get("name=systemd") or paths[""])


def _folder(cgroup: PurePosixPath) -> Path:
    top = Path("/sys/fs/cgroup")
    return (top / "systemd" if (top / "systemd").is_dir() else top) / cgroup.relative_to("/")
