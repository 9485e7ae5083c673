"""A sandbox's record in E2B's words."""

import math
import os
from collections.abc import Container
from datetime import timedelta

import psutil

from sandlease.errors import SandboxNotFound
from sandlease.ledger import sandboxes
from sandlease.ledger.sandboxes import Record
from sandlease.model.records import SandboxInfo
from sandlease.model.spec import Spec
from sandlease.server.e2b import access, envd, labels
from sandlease.server.e2b.control.options import EVERYWHERE, hosts_of
from sandlease.server.e2b.exchange import Call
from sandlease.server.fleet import Tenant
from sandlease.server.fleet.space import LEASED

STATES = {"running": "running", "paused": "paused", "stopped": "paused"}
"""E2B's word for each status that it knows of. `connect` resumes a stopped one too."""

# The SDKs require an end.
_NEVER = timedelta(days=36500)
_MACHINE_MEMORY: int = psutil.virtual_memory().total


async def find(tenant: Tenant, name_or_id: str, states: Container[str] = STATES) -> Record:
    """E2B knows nothing of a sandbox that has ended, so its cause goes into the message."""
    found = await tenant.get(name_or_id)
    record = await tenant.fleet.core.ledger.read(sandboxes.get, found.id)
    if record.info.labels.get(LEASED) != tenant.token.name:
        raise SandboxNotFound(f"the server has no sandbox {name_or_id!r:.140} for this token")
    if record.info.status not in states:
        causes = [each.message for each in record.info.errors if each.fatal]
        why = causes[0] if causes else record.info.end_reason
        raise SandboxNotFound(f"sandbox {found.id} is {record.info.status} ({why})")
    return record


def template_of(info: SandboxInfo) -> str:
    return info.labels.get(labels.TEMPLATE) or info.image or "base"


def cpus_of(spec: Spec) -> int:
    return math.ceil(spec.cpus or os.cpu_count() or 1)


def memory_of(spec: Spec) -> int:
    return spec.memory or _MACHINE_MEMORY


def summary(tenant: Tenant, record: Record) -> dict[str, object]:
    info, spec = record.info, record.row.spec
    return {
        "sandboxID": info.id,
        "templateID": template_of(info),
        "alias": template_of(info),
        "clientID": "sandlease",
        "envdVersion": envd.VERSION,
        "state": STATES.get(info.status, info.status),
        "metadata": labels.metadata_of(info.labels),
        "startedAt": info.created_at,
        "endAt": info.expires_at or info.created_at + _NEVER,
        "expiresAt": info.expires_at if STATES.get(info.status) == "paused" else None,
        "pausedRetentionSeconds": retention_of(info),
        "cpuCount": cpus_of(spec),
        "memoryMB": memory_of(spec) >> 20,
        "diskSizeMB": (spec.disk or 0) >> 20,
        "volumeMounts": [
            {"name": tenant.space.plain(each.drive), "path": each.target} for each in spec.drives
        ],
    }


def retention_of(info: SandboxInfo) -> int | None:
    text = info.labels.get(labels.RETENTION, "")
    return int(text) if text.isdecimal() else None


def details(call: Call, record: Record) -> dict[str, object]:
    """With the credentials that an SDK needs to use it."""
    tenant, info = call.tenant, record.info
    hosts, traffic = hosts_of(info.network), info.labels.get(labels.TRAFFIC)
    network = {
        "allowOut": [host for host in hosts if host != "*"],
        "denyOut": [] if "*" in hosts else [EVERYWHERE],
        "allowPublicTraffic": traffic != "private",
    }
    return summary(tenant, record) | {
        "domain": access.domain(call.request, tenant, info.id, traffic),
        "envdAccessToken": access.envd_token(tenant, info.id),
        "trafficAccessToken": access.traffic_token(tenant, info.id),
        "allowInternetAccess": "*" in hosts,
        "network": network,
        "lifecycle": {"onTimeout": "kill", "autoResume": False},
    }
