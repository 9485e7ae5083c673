"""The rights that the provider uses. deploy/kubernetes-rbac.yaml grants exactly these."""

from sandlease.providers.kubernetes.client import Client
from sandlease.providers.kubernetes.objects import (
    Event,
    Job,
    NetworkPolicy,
    Object,
    Pod,
    Secret,
    VolumeClaim,
)

RIGHTS: list[tuple[type[Object], str, tuple[str, ...]]] = [
    (Job, "", ("create", "get", "list", "patch", "delete")),
    (Pod, "", ("list", "watch", "deletecollection")),
    (Pod, "log", ("get",)),
    (Pod, "exec", ("get", "create")),
    (Pod, "portforward", ("get", "create")),
    (Secret, "", ("create", "list", "deletecollection")),
    (NetworkPolicy, "", ("create", "list", "deletecollection")),
    (VolumeClaim, "", ("create", "list", "watch", "deletecollection")),
    (Event, "", ("list", "watch")),
]


async def missing_rights(client: Client) -> list[str]:
    return [
        f"{verb} {kind.plural}/{part}".removesuffix("/")
        for kind, part, verbs in RIGHTS
        for verb in verbs
        if not await client.may(verb, kind, part)
    ]
