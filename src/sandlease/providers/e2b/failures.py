"""The SDK's exceptions as ours."""

import contextlib
import re
from collections.abc import Iterator

import e2b

from sandlease.errors import (
    CredentialsRejected,
    ProviderUnavailable,
    QuotaExceeded,
    SandboxGone,
    SandleaseError,
    Throttled,
    Unsupported,
)

# A full quota and too many requests are both a 429, and only the wording tells them apart.
_QUOTA = re.compile(r"concurrent|quota", re.IGNORECASE)
_BAD_REQUEST = re.compile(r"(?!408)4\d\d: ")


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except SandleaseError:
        raise
    except Exception as error:
        raise as_ours(error) from error


def as_ours(error: Exception) -> SandleaseError:
    said = str(error) or type(error).__name__
    match error:
        case e2b.AuthenticationException():
            return CredentialsRejected(f"E2B rejected the credentials: set E2B_API_KEY ({said})")
        case e2b.RateLimitException():
            return (QuotaExceeded if _QUOTA.search(said) else Throttled)(f"E2B answered {said}")
        case e2b.SandboxNotFoundException() | e2b.SandboxNotRunningException():
            return SandboxGone(f"E2B no longer runs the sandbox: {said}")
    if isinstance(error, e2b.InvalidArgumentException) or _BAD_REQUEST.match(said):
        return Unsupported(f"E2B refused the request: {said}")
    return ProviderUnavailable(f"a request to E2B failed: {said}")
