"""What a sandbox should be, after its options have been checked."""

from typing import Literal

from msgspec import Struct

from sandlease.model.image import Image

Isolation = Literal["process", "gvisor", "vm"]
Restart = Literal["never", "on-failure"]

# An allow-list holds rules that `sandlease.model.network` has checked.
Network = Literal["none", "public"] | tuple[str, ...]

SETUP_TIMEOUT = 3600.0


class Port(Struct, frozen=True):
    """A guest port published on this machine. A `host` of 0 asks for any free port."""

    guest: int
    host: int = 0
    bind: str = "127.0.0.1"

    @property
    def url(self) -> str:
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.bind, self.bind)
        return (
            f"http://[{address}]:{self.host}" if ":" in address else f"http://{address}:{self.host}"
        )


class Mount(Struct, frozen=True):
    """A host folder or file, shared with the sandbox."""

    source: str
    target: str
    read_only: bool = True


class DriveMount(Struct, frozen=True):
    """A drive, or its folder `subpath`, mounted at `target`."""

    drive: str
    target: str
    read_only: bool = False
    subpath: str = ""


class Spec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    image: Image | None = None
    snapshot: str | None = None
    labels: dict[str, str] = {}
    env: dict[str, str] = {}
    workdir: str | None = None
    user: str | None = None
    setup: str | None = None
    setup_timeout: float = SETUP_TIMEOUT
    cache_setup: bool = False
    cpus: float | None = None
    memory: int | None = None
    disk: int | None = None
    pids: int | None = None
    network: Network = "none"
    ports: tuple[Port, ...] = ()
    mounts: tuple[Mount, ...] = ()
    drives: tuple[DriveMount, ...] = ()
    isolation: Isolation = "process"
    restart: Restart = "never"


class Claim(Struct, frozen=True, kw_only=True):
    """A request for a pool's member. Its `env` and `labels` add to the pool's."""

    pool: str
    timeout: float
    name: str | None = None
    env: dict[str, str] = {}
    labels: dict[str, str] = {}
