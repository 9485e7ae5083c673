"""`dcode --sandbox sandlease`.

dcode ends its server with SIGTERM and never calls `delete` after a good run. That server owns the
lease, so the sandbox goes with it.
"""

from typing import TYPE_CHECKING, Any

from deepagents_code.integrations.sandbox_provider import (
    SandboxNotFoundError,
    SandboxProvider,
    SandboxProviderMetadata,
)

import sandlease

if TYPE_CHECKING:
    from sandlease.integrations.deepagents import SandleaseBackend


class SandleaseProvider(SandboxProvider):
    """dcode builds this several times a run just to read `metadata`, so that loads nothing."""

    @property
    def metadata(self) -> SandboxProviderMetadata:
        return SandboxProviderMetadata(
            name="sandlease", working_dir="/workspace", supports_snapshot_name=True
        )

    def get_or_create(self, *, sandbox_id: str | None = None, **options: Any) -> "SandleaseBackend":
        """`options` are those of `Sandbox.create`, from the `params` table of dcode's config."""
        from deepagents_code.integrations.sandbox_factory import get_default_working_dir

        from sandlease.integrations.deepagents import SandleaseBackend

        if sandbox_id is not None:
            try:
                return SandleaseBackend(sandlease.Sandbox.connect(sandbox_id))
            except (sandlease.SandboxNotFound, sandlease.SandboxGone) as error:
                raise SandboxNotFoundError(str(error)) from error

        if options.get("snapshot"):
            options.pop("image", None)  # the flag wins over the config's image
        # dcode tells the model that it works in this folder.
        options.setdefault("workdir", get_default_working_dir("sandlease"))
        return SandleaseBackend(sandlease.Sandbox.create(**options))

    def delete(self, *, sandbox_id: str, **_: Any) -> None:
        sandlease.Sandbox.delete(sandbox_id)
