"""The SDK's errors as ours."""

import contextlib
from collections.abc import Iterator

from daytona import v2

from sandlease.contract.common.refusals import refusal
from sandlease.errors import ImageRefused, ProviderUnavailable, SandboxGone
from sandlease.providers.daytona.options import CREDENTIALS_FIX

_QUOTA = ("LIMIT_EXCEEDED", "PROJECT_BUDGET_EXCEEDED", "ORG_SUSPENDED")
_IMAGE = (v2.ImageNotFoundError, v2.ImageBuildFailedError, v2.ImageTooLargeError)


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except _IMAGE as error:
        raise ImageRefused(f"Daytona can't use the image: {error.message:.300}") from error
    except v2.DaytonaError as error:
        # The SDK also says 400 when it can't read a reply, which proves nothing of the outcome.
        unreadable = error.source == "SDK" and "response" in error.message
        if error.status_code is None or unreadable:
            raise ProviderUnavailable(f"no answer from Daytona: {error.message:.300}") from error
        quota = error.code in _QUOTA
        raise refusal(
            "Daytona", error.status_code, error.message, fix=CREDENTIALS_FIX, quota=quota
        ) from error


@contextlib.contextmanager
def translated_for_sandbox() -> Iterator[None]:
    with translated():
        try:
            yield
        except (v2.NotFoundError, v2.GoneError, v2.SandboxNotRunningError) as error:
            raise SandboxGone(f"Daytona says: {error.message:.300}") from error
