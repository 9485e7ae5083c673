"""Pools, snapshots and drives, by name."""

from abc import ABC, abstractmethod
from pathlib import Path

from sandlease.contract.values import Ref
from sandlease.model.query import Query
from sandlease.model.records import DriveInfo, DriveRule, Page, PoolInfo, SnapshotInfo
from sandlease.model.spec import Spec


class Catalog(ABC):
    """Normally the ledger. A provider that fronts another Sandlease offers that one's instead.

    Such a provider gets the names in `Spec.snapshot`, `Spec.drives` and `Request.claim` as they
    are. The methods raise what the public calls of the same name do.
    """

    @abstractmethod
    async def apply_pool(
        self, name: str, spec: Spec, size: int, max_size: int | None, ttl: float | None
    ) -> PoolInfo: ...

    @abstractmethod
    async def get_pool(self, name: str) -> PoolInfo: ...

    @abstractmethod
    async def list_pools(self, query: Query) -> Page[PoolInfo]: ...

    @abstractmethod
    async def delete_pool(self, name: str, force: bool) -> None: ...

    async def take_snapshot(self, ref: Ref, name: str, labels: dict[str, str]) -> SnapshotInfo:
        """Only a provider's catalog is asked for this."""
        raise NotImplementedError

    @abstractmethod
    async def get_snapshot(self, name: str) -> SnapshotInfo: ...

    @abstractmethod
    async def list_snapshots(self, query: Query) -> Page[SnapshotInfo]: ...

    @abstractmethod
    async def delete_snapshot(self, name: str) -> None: ...

    @abstractmethod
    async def export_snapshot(self, name: str, tag: str, path: Path) -> None: ...

    @abstractmethod
    async def create_drive(
        self, name: str, labels: dict[str, str], rules: list[DriveRule]
    ) -> DriveInfo: ...

    @abstractmethod
    async def get_drive(self, name: str) -> DriveInfo: ...

    @abstractmethod
    async def list_drives(self, query: Query) -> Page[DriveInfo]: ...

    @abstractmethod
    async def delete_drive(self, name: str) -> None: ...
