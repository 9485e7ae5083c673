"""Request bodies. No field can hold a path, a port, a process or a provider of the server's."""

from typing import Annotated

from msgspec import Meta, Struct

from sandlease.model.records import DriveRule
from sandlease.model.spec import SETUP_TIMEOUT, DriveMount, Isolation, Restart

DEFAULT_TTL = 300.0

# These two only document: the core's own checks give better messages.
Name = Annotated[str, Meta(extra_json_schema={"pattern": "^[A-Za-z0-9][A-Za-z0-9_.-]{0,95}$"})]
User = Annotated[
    str, Meta(description='A name, a uid or "user:group"', examples=["root", "1000:1000"])
]
Seconds = Annotated[float, Meta(gt=0, le=3e9)]
Ttl = Annotated[
    Seconds | None,
    Meta(description="Seconds until it is destroyed. null is the longest that the server allows."),
]
Hosts = Annotated[str | list[str], Meta(description='"none", "public" or a list of hosts')]
Size = Annotated[int, Meta(ge=1, le=65535)]


class Body(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class NewMount(DriveMount, frozen=True, forbid_unknown_fields=True):
    """A drive, or its folder `subpath`, mounted at `target`."""


class NewRule(DriveRule, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Lets sandboxes that carry all of `labels` mount the drive's folder `subpath`, or below."""


class Options(Body, frozen=True, kw_only=True):
    """What a sandbox is. Each option means what it does in `Sandbox.create`."""

    image: Annotated[str, Meta(description="A name in a registry")] | None = None
    snapshot: Name | None = None
    labels: dict[str, str] = {}
    env: dict[str, str] = {}
    workdir: str | None = None
    user: User | None = None
    setup: str | None = None
    setup_timeout: Seconds = SETUP_TIMEOUT
    cache_setup: bool = False
    cpus: Annotated[float, Meta(le=1e6)] | None = None
    memory: int | str | None = None
    disk: int | str | None = None
    pids: int | None = None
    network: Hosts = "none"
    drives: list[NewMount] = []
    isolation: Isolation = "process"
    restart: Restart = "never"


class NewSandbox(Options, frozen=True, kw_only=True):
    name: Name | None = None
    ttl: Ttl = DEFAULT_TTL
    idle_timeout: Seconds | None = None


class NewClaim(Body, frozen=True, kw_only=True):
    name: Name | None = None
    labels: dict[str, str] = {}
    env: dict[str, str] = {}
    timeout: Annotated[Seconds, Meta(description="Seconds to wait for a member")] = 300.0
    ttl: Ttl = DEFAULT_TTL
    idle_timeout: Seconds | None = None


class Renewal(Body, frozen=True, kw_only=True):
    ttl: Ttl


class NetworkChange(Body, frozen=True, kw_only=True):
    network: Hosts


class TerminalSize(Body, frozen=True, kw_only=True):
    rows: Size
    columns: Size


class NewCommand(Body, frozen=True, kw_only=True):
    command: Annotated[str | list[str], Meta(description="Text for /bin/sh, or argv")]
    env: dict[str, str] = {}
    cwd: str | None = None
    user: User | None = None
    timeout: Seconds | None = None


class NewRun(NewCommand, frozen=True, kw_only=True):
    input: str | None = None


class NewProcess(NewCommand, frozen=True, kw_only=True):
    stdin: bool = False
    terminal: TerminalSize | None = None


class Signal(Body, frozen=True, kw_only=True):
    number: Annotated[int, Meta(ge=1, le=64)]


class ImageName(Body, frozen=True, kw_only=True):
    name: Annotated[str | None, Meta(description="null is the provider's default image")] = None


class PoolSettings(Options, frozen=True, kw_only=True):
    size: Annotated[int, Meta(ge=0)] = 1
    max_size: Annotated[int, Meta(ge=1)] | None = None
    ttl: Seconds | None = None


class NewSnapshot(Body, frozen=True, kw_only=True):
    name: Name
    labels: dict[str, str] = {}


class NewForkPoint(Body, frozen=True, kw_only=True):
    ttl: Annotated[float, Meta(gt=0, le=3600)] = DEFAULT_TTL


class NewDrive(Body, frozen=True, kw_only=True):
    name: Name
    labels: dict[str, str] = {}
    rules: list[NewRule] = []
