"""A sandbox's use of the machine. Samples are taken only when somebody asks."""

import math
import shutil
import time
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime

import anyio

from sandlease.model.records import Metrics
from sandlease.server.e2b.control.descriptions import cpus_of, memory_of
from sandlease.server.e2b.exchange import Call, Message, PerBox, Routes

_MOST_SAMPLES = 720


class Span(Message, frozen=True):
    start: float = 0
    end: float = math.inf


@dataclass(frozen=True)
class Sample:
    time: float
    used: Metrics
    cores: float
    """How many were busy, on average, since the sample before."""


_samples = PerBox[deque[Sample]](lambda: deque(maxlen=_MOST_SAMPLES))
routes = Routes()


@routes.on("GET", "/sandboxes/{sandbox}/metrics")
async def get_metrics(call: Call, sandbox: str) -> object:
    span, box = call.query(Span), await call.tenant.connect(sandbox)
    samples, spec = _samples[box], box.connection.spec
    used, now = await box.metrics(), time.time()
    last = samples[-1] if samples else Sample(box.info.created_at.timestamp(), Metrics(), 0)
    busy = (used.cpu_seconds or 0) - (last.used.cpu_seconds or 0)
    samples.append(Sample(now, used, max(busy, 0) / max(now - last.time, 0.01)))
    disk = await anyio.to_thread.run_sync(shutil.disk_usage, call.tenant.fleet.core.home)
    return [
        {
            "timestamp": datetime.fromtimestamp(sample.time, UTC),
            "timestampUnix": int(sample.time),
            "cpuCount": cpus_of(spec),
            "cpuUsedPct": round(min(sample.cores / cpus_of(spec), 1) * 100, 2),
            "memUsed": sample.used.memory_bytes or 0,
            "memTotal": memory_of(spec),
            "memCache": 0,
            "diskUsed": sample.used.disk_bytes or 0,
            "diskTotal": spec.disk or disk.total,
        }
        for sample in samples
        if span.start <= int(sample.time) <= span.end
    ]
