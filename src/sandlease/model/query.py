"""Which records a listing asks for."""

from collections.abc import Iterable, Mapping
from typing import get_args

from msgspec import Struct

from sandlease.errors import InvalidArgument
from sandlease.model.options import parse_labels
from sandlease.model.records import Status

MAX_PAGE_SIZE = 1000


class Query(Struct, frozen=True, kw_only=True):
    labels: dict[str, str] = {}
    statuses: tuple[str, ...] = ()
    provider: str | None = None
    page_size: int = 100
    cursor: str | None = None


def parse_query(
    labels: Mapping[str, str] | None,
    page_size: int,
    cursor: str | None,
    status: str | Iterable[str] | None = None,
    provider: str | None = None,
) -> Query:
    statuses = (status,) if isinstance(status, str) else tuple(dict.fromkeys(status or ()))
    for each in statuses:
        if each not in get_args(Status):
            raise InvalidArgument(f"status is one of {', '.join(get_args(Status))}, not {each!r}")
    if not isinstance(page_size, int) or not 1 <= page_size <= MAX_PAGE_SIZE:
        raise InvalidArgument(f"page_size must be from 1 to {MAX_PAGE_SIZE}, not {page_size!r}")
    if provider is not None and not (isinstance(provider, str) and provider.isprintable()):
        raise InvalidArgument(f"provider must be a name, not {provider!r:.80}")
    return Query(
        labels=parse_labels(labels),
        statuses=statuses,
        provider=provider,
        page_size=page_size,
        cursor=cursor,
    )
