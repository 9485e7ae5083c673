"""The ledger's records. Times are Unix times."""

from typing import Any, Literal

from msgspec import Struct, structs

from sandlease.host.processes import ProcessId
from sandlease.ledger.table import Table
from sandlease.model.records import DriveRule, EndReason, Status
from sandlease.model.spec import Port, Spec

StorageKind = Literal["snapshot", "drive"]
Kind = Literal["sandbox"] | StorageKind


class Binding(Struct, frozen=True):
    """All that it takes to build a provider again. A stored one has no secret settings."""

    name: str
    path: str
    settings: dict[str, Any] = {}


class Lease(Struct, frozen=True, kw_only=True):
    """The part of a sandbox's record that decides how long it lives."""

    id: str
    status: Status = "creating"
    owner: ProcessId | None
    expires_at: float | None = None
    idle_timeout: float | None = None
    active_at: float
    resource: str | None = None
    """The key of the attempt that serves it."""
    instance: int = 1
    ports: list[Port] = []
    pool_id: str | None = None
    pool_revision: int | None = None
    """The revision of its pool's spec that it was made from. A claim clears this."""

    @property
    def is_usable(self) -> bool:
        """A stopped one is, since a use restarts it."""
        return self.status in ("creating", "running", "paused", "stopped")

    @property
    def has_ended(self) -> bool:
        return self.status in ("deleting", "deleted")

    @property
    def is_spare(self) -> bool:
        """A pool member that nobody has claimed."""
        return self.pool_revision is not None

    @property
    def is_persistent(self) -> bool:
        return self.owner is None and not self.is_spare


class Private(Struct, frozen=True):
    """What is never listed or logged, and is erased with the sandbox."""

    env: dict[str, str]
    setup: str | None


class SandboxRow(Lease, frozen=True, kw_only=True):
    name: str | None = None
    spec: Spec
    private: Private | None
    provider: str | None = None
    pool: str | None = None
    workdir: str | None = None
    image_command: list[str] = []
    restarts: int = 0
    created_at: float
    ended_at: float | None = None
    end_reason: EndReason | None = None

    @property
    def whole_spec(self) -> Spec:
        return structs.replace(self.spec, **structs.asdict(self.private or Private({}, None)))


class Resource(Struct, frozen=True, kw_only=True):
    """Something that may exist at a provider. The row goes only when it is confirmed absent."""

    key: str
    """For what was recovered from a lost ledger, whose mark it carries, this is `LEDGER/KEY`."""
    kind: Kind
    parent: str
    binding: Binding
    scope: str
    state: Literal["requested", "live", "doomed"] = "requested"
    arrived: bool = False
    """The provider said that it made it."""
    native: str | None = None
    settling_time: float = 0
    settled_at: float = 0
    """Before this, absence proves nothing: the create's outcome was unknown."""
    holder: ProcessId | None = None
    """The process that alone may act on it, until `held_until` or its own death."""
    held_until: float = 0
    failures: int = 0
    retry_at: float = 0
    deadline: float | None = None
    """When the provider will delete it unasked."""
    deadline_goal: str | None = None
    """What `deadline` was last set for; see `core.guarding.decisions.deadline_goal`."""


class Scope(Struct, frozen=True):
    """An endpoint and account that this ledger has used, and so may have orphans at."""

    scope: str
    binding: Binding
    cool_until: float = 0
    """After an outage, chains try it last until then."""


class PoolRow(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    spec: Spec
    chain: list[Binding]
    scope: str
    revision: int = 1
    size: int
    max_size: int | None
    created_at: float
    expires_at: float | None
    failures: int = 0
    retry_at: float = 0
    error: str | None = None

    def is_draining(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class StorageRow(Struct, frozen=True, kw_only=True):
    """A snapshot or a drive. Its `id` is also its resource's key."""

    id: str
    kind: StorageKind
    name: str
    status: Literal["creating", "ready", "deleting"] = "creating"
    owner: ProcessId | None
    """Its maker, until it is ready. A hidden one stays owned until its forks exist."""
    hidden: bool = False
    provider: str
    spec: Spec
    """Its labels and, for a snapshot, the image, workdir and user of its source."""
    rules: list[DriveRule] = []
    created_at: float


class Presence(Struct, frozen=True, kw_only=True):
    """A process that is running a command in a sandbox, or waiting in line for a pool."""

    id: str
    subject: str
    process: ProcessId
    since: float
    until: float | None = None


LEASES = Table("sandboxes", Lease, json=("ports",))
SANDBOXES = Table("sandboxes", SandboxRow, json=("ports", "spec", "private", "image_command"))
RESOURCES = Table("resources", Resource, json=("binding",))
SCOPES = Table("scopes", Scope, json=("binding",))
POOLS = Table("pools", PoolRow, json=("spec", "chain"))
STORAGE = Table("storage", StorageRow, json=("spec", "rules"))
PRESENCE = Table("presence", Presence)
