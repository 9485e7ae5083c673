"""The HTTP answer for each exception."""

import logging
import secrets

from starlette.responses import Response

from sandlease import errors
from sandlease.server.bodies import TooLarge
from sandlease.wire import codec
from sandlease.wire.problems import Problem, problem_of

log = logging.getLogger("sandlease.server")

# The first that fits.
_STATUSES: dict[type[Exception] | tuple[type[Exception], ...], int] = {
    TooLarge: 413,
    errors.InvalidArgument: 400,
    (errors.AccessDenied, PermissionError): 403,
    (errors.NotFound, FileNotFoundError): 404,
    errors.SandboxGone: 410,
    (errors.Unsupported, errors.CommandError): 422,
    (errors.QuotaExceeded, errors.Throttled, errors.LimitReached): 429,
    (errors.ProviderUnavailable, errors.WardenUnavailable, errors.CleanupFailed): 503,
    (errors.LedgerError, errors.InvalidSettings): 503,
}


def explain(error: Exception) -> tuple[int, Problem]:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if not isinstance(error, errors.SandleaseError | OSError):
        incident = secrets.token_hex(4)
        log.error("incident %s", incident, exc_info=error)
        message = f"the server failed: its log has the details under incident {incident}"
        # Not retryable, since nobody knows how far the request got.
        return 500, Problem(code=errors.ProviderUnavailable.code, message=message)
    if isinstance(error, errors.NoProviderAvailable):
        return 503 if error.retryable else 422, problem_of(error)
    fitting = (status for kinds, status in _STATUSES.items() if isinstance(error, kinds))
    return next(fitting, 409), problem_of(error)


def refusal(status: int, problem: Problem, headers: dict[str, str] | None = None) -> Response:
    return Response(codec.encode(problem), status, headers, codec.JSON)
