"""What the providers that front a vendor's SDK have in common."""

import hashlib
import importlib
from collections.abc import Mapping

import anyio

from sandlease.contract.shell import Shell
from sandlease.contract.values import Ref
from sandlease.errors import (
    CredentialsRejected,
    ProviderUnavailable,
    QuotaExceeded,
    SandleaseError,
    Throttled,
    Unsupported,
)
from sandlease.model.spec import Spec

KEY_LABEL = "sandlease-key"
LEDGER_LABEL = "sandlease-ledger"

_FIRST_USABLE = """
for folder; do mkdir -p "$folder" && [ -w "$folder" ] && printf %s "$folder" && exit; done
id -u; id -g; exit 1
"""


async def import_sdk(module: str, extra: str) -> None:
    """Import a module that needs a vendor's SDK, off the loop, since that takes seconds."""
    try:
        await anyio.to_thread.run_sync(importlib.import_module, module)
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"the {extra} provider needs the package {error.name}. "
            f"In the Sandlease checkout, run: pip install '.[{extra}]'"
        ) from None


def labels_for(ref: Ref) -> dict[str, str]:
    return {KEY_LABEL: ref.key, LEDGER_LABEL: ref.ledger}


def is_ours(ref: Ref, labels: Mapping[str, str] | None) -> bool:
    return labels_for(ref).items() <= (labels or {}).items()


def account_of(credential: str) -> str:
    """Tells accounts apart in a scope, where a random key is all that names one."""
    return f"key {hashlib.sha256(credential.encode()).hexdigest()[:12]}"


def refusal(vendor: str, status: int, said: str, *, fix: str, quota: bool) -> SandleaseError:
    """Our error for an HTTP status. `fix` says how to give working credentials.

    Only a plain `ProviderUnavailable` tells the core that a create may have gone through.
    """
    said = " ".join(said.split())[:300] or f"HTTP {status}"
    if quota or status == 402:
        return QuotaExceeded(f"{vendor}'s quota is used up: {said}")
    if status in (401, 403):
        return CredentialsRejected(f"{vendor} rejected the credentials: {said}. {fix}")
    if status == 429:
        return Throttled(f"{vendor} is limiting requests: {said}")
    if status in (400, 413, 422):
        return Unsupported(f"{vendor} refused the request: {said}")
    return ProviderUnavailable(f"{vendor} answered {status}: {said}")


async def make_workdir(shell: Shell, spec: Spec, default: str = "/workspace") -> str:
    """Return a new sandbox's workdir, once it exists and the spec's user can write it."""
    folder = spec.workdir or default
    # An image's own user may not be able to write the root folder, and nobody else can be asked.
    choices = [folder] if spec.workdir or spec.user else [folder, f"/tmp{folder}"]
    made = await shell.run(_FIRST_USABLE, *choices, user=spec.user)
    if made.exit_code and spec.user:
        script = 'mkdir -p "$1" && chown "$2" "$1" && printf %s "$1"'
        made = await shell.run(script, folder, ":".join(made.stdout.split()), user="root")
    if made.exit_code or made.stdout not in choices:
        why = made.stderr.strip() or "it is read-only"
        raise Unsupported(f"the workdir {folder} can't be used: {why:.300}")
    return made.stdout
