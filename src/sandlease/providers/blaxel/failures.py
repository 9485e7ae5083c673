"""Blaxel's refusals as our errors, and its record of a sandbox as a state."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import httpx

from sandlease.contract import Fault, State
from sandlease.contract.common.refusals import one_line, refusal
from sandlease.errors import ImageRefused, ProviderUnavailable
from sandlease.providers.blaxel.options import CREDENTIALS_FIX

_STARTING = ("UPLOADING", "BUILDING", "BUILT", "DEPLOYING", "UNARCHIVING")
_MAX_ERROR_BYTES = 1 << 16


class Refused(Exception):
    def __init__(self, status: int, code: str, said: str) -> None:
        super().__init__(said)
        self.status, self.code = status, code


async def raise_if_refused(response: httpx.Response) -> None:
    """Sees each reply before the SDK, which returns some errors and fails to parse others."""
    if response.is_success:
        return
    body = await anext(response.aiter_bytes(_MAX_ERROR_BYTES), b"")
    try:
        fields = httpx.Response(200, content=body).json()
        if isinstance(fields.get("error"), dict):  # as its gateway words them
            fields = fields["error"]
        code, said = fields.get("code"), fields.get("message") or fields.get("error")
    except (ValueError, AttributeError):
        code, said = None, None
    raise Refused(response.status_code, str(code), str(said or response.reason_phrase))


@contextlib.contextmanager
def ignoring(status: int) -> Iterator[None]:
    try:
        yield
    except Refused as refused:
        if refused.status != status:
            raise


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Refused as refused:
        if refused.code in ("INVALID_IMAGE", "IMAGE_NOT_FOUND"):
            raise ImageRefused(
                f"Blaxel can't use the image: {refused!s:.300}. A name that starts with "
                "blaxel/ or sandbox/ must be one that it has: see `bl get images`"
            ) from None
        quota = refused.code == "QUOTA_EXCEEDED"
        raise refusal(
            "Blaxel", refused.status, str(refused), fix=CREDENTIALS_FIX, quota=quota
        ) from None
    except httpx.HTTPError as error:
        raise ProviderUnavailable(f"no answer from Blaxel: {error!r:.300}") from error


def state_of(record: dict[str, Any]) -> State:
    """Blaxel names each boot that had a failure, and we number them as they first appear."""
    boots: dict[str | None, int] = {}
    survived, cause = [], None
    errors = record.get("errors") or []
    last_fatal = next((error for error in reversed(errors) if error.get("fatal")), None)
    for error in errors:
        instance = boots.setdefault(error.get("instance"), len(boots) + 1)
        fault = _fault(error, instance)
        if error is last_fatal:
            cause = fault
        else:
            survived.append(fault)

    status, faults, boot = record.get("status"), tuple(survived), len(boots) or None
    if status in _STARTING:
        return State("starting", None, faults, boot)
    if status == "DEPLOYED":  # standby too, which any call ends
        return State("running", None, faults, boot)
    if status == "DELETING":
        return State("deleting", cause, faults, boot)
    if status is None:
        raise ProviderUnavailable("Blaxel's record of the sandbox has no status")
    return State("dead", cause or Fault("VM_EXITED", f"Blaxel reports it {status}"), faults, boot)


def _fault(error: dict[str, Any], instance: int) -> Fault:
    code, named, when = error.get("code") or "VM_EXITED", error.get("instance"), error.get("time")
    message = one_line(error.get("message") or "Blaxel gave no reason")
    time = None
    with contextlib.suppress(TypeError, ValueError):
        time = datetime.fromisoformat(when or "").timestamp()
    where = f" (instance {named})" if named else ""
    return Fault(code, message + where, f"{code} {named} {when}", time, instance)
