"""A sandbox's life: create, connect, pause, fork and kill."""

import time
from typing import Annotated

import anyio
from msgspec import Meta, field

from sandlease.errors import InUse, Unsupported
from sandlease.server.bodies import read_whole
from sandlease.server.e2b.control import options
from sandlease.server.e2b.control.descriptions import STATES, details, find, retention_of
from sandlease.server.e2b.control.options import DEFAULT_TIMEOUT, Seconds, ttl_of
from sandlease.server.e2b.exchange import Call, Message, Routes
from sandlease.server.e2b.failures import explain
from sandlease.wire.requests import NewMount, NewSandbox

_TIME_TO_FORK = 60


class Timeout(Message, frozen=True):
    timeout: Seconds = DEFAULT_TIMEOUT


class Connect(Timeout, frozen=True):
    memory: bool | None = None
    cpu_count: int | None = None
    memory_mb: int | None = field(default=None, name="memoryMB")


class Pause(Message, frozen=True):
    memory: bool | None = None


class Fork(Timeout, frozen=True):
    count: Annotated[int, Meta(ge=1, le=100)] = 1


routes = Routes()


@routes.on("POST", "/sandboxes", 201)
@routes.on("POST", "/v2/sandboxes", 201)
async def create(call: Call) -> object:
    wanted = await options.translate(call.tenant, options.parse(await read_whole(call.request)))
    box = await call.tenant.create(wanted, call.request.headers.get("idempotency-key"))
    return details(call, box.connection.record)


@routes.on("GET", "/sandboxes/{sandbox}")
async def get(call: Call, sandbox: str) -> object:
    return details(call, await find(call.tenant, sandbox))


@routes.on("DELETE", "/sandboxes/{sandbox}")
async def kill(call: Call, sandbox: str) -> None:
    record = await find(call.tenant, sandbox, (*STATES, "creating", "failed", "deleting"))
    await call.tenant.destroy(record.info.id)


@routes.on("POST", "/sandboxes/{sandbox}/connect")
@routes.on("POST", "/v2/sandboxes/{sandbox}/connect")
@routes.on("POST", "/sandboxes/{sandbox}/resume", 201)
async def connect(call: Call, sandbox: str) -> object:
    """Resumes a paused sandbox. The timeout of a running one is only ever lengthened."""
    wanted = await call.body(Connect)
    if wanted.memory is False or wanted.cpu_count or wanted.memory_mb:
        raise Unsupported("Sandlease resumes a sandbox as it was: leave out on_resume")
    box = await call.tenant.connect((await find(call.tenant, sandbox)).info.id)
    await box.refresh()
    if STATES.get(box.status) == "paused":
        # The deadline comes first, so that no failure leaves it running without one.
        await box.renew(ttl_of(wanted.timeout))
        await box.resume()
    elif box.expires_at and box.expires_at.timestamp() < time.time() + wanted.timeout:
        await box.renew(ttl_of(wanted.timeout))
    return details(call, await find(call.tenant, sandbox))


@routes.on("POST", "/sandboxes/{sandbox}/timeout")
async def set_timeout(call: Call, sandbox: str) -> None:
    wanted = await call.body(Timeout)
    await (await call.tenant.connect(sandbox)).renew(ttl_of(wanted.timeout))


@routes.on("POST", "/sandboxes/{sandbox}/pause")
async def pause(call: Call, sandbox: str) -> None:
    """As at E2B, the timeout no longer counts once a sandbox is paused."""
    if (await call.body(Pause)).memory is False:
        raise Unsupported("Sandlease's pause keeps memory: for files alone, take a snapshot")
    info = (await find(call.tenant, sandbox)).info
    if STATES[info.status] == "paused":
        raise InUse(f"sandbox {info.id} is paused already")
    box = await call.tenant.connect(info.id)
    await box.pause()
    await box.renew(retention_of(info))


@routes.on("PUT", "/sandboxes/{sandbox}/network")
async def set_network(call: Call, sandbox: str) -> None:
    network = options.network_of(call.tenant, await call.body(options.Rules))
    await (await call.tenant.connect(sandbox)).set_network(network)


@routes.on("POST", "/sandboxes/{sandbox}/fork", 201)
async def fork(call: Call, sandbox: str) -> object:
    """Each fork succeeds or fails by itself."""
    tenant, wanted = call.tenant, await call.body(Fork)
    source = await find(tenant, sandbox)
    point = await tenant.snapshots.take_fork_point(await tenant.connect(sandbox), _TIME_TO_FORK)
    spec, plain = source.row.spec, tenant.space.plain
    copy = NewSandbox(
        snapshot=point.name,
        ttl=ttl_of(wanted.timeout),
        labels=tenant.space.shown(source.info).labels,
        cpus=spec.cpus,
        memory=spec.memory,
        disk=spec.disk,
        pids=spec.pids,
        isolation=spec.isolation,
        network=options.hosts_of(spec.network),
        drives=[NewMount(plain(d.drive), d.target, d.read_only, d.subpath) for d in spec.drives],
    )
    outcomes: list[object] = []

    async def make_one() -> None:
        try:
            box = await tenant.create(copy)
            outcomes.append({"sandbox": details(call, box.connection.record)})
        except Exception as error:
            failure = explain(error, in_sandbox=False)
            outcomes.append({"error": {"code": failure.status, "message": failure.message}})

    async with anyio.create_task_group() as tasks:
        for _ in range(wanted.count):
            tasks.start_soon(make_one)
    return outcomes
