"""What E2B's daemon offers inside a guest. Here the server does it, so an image needs no daemon."""

from starlette.responses import Response

from sandlease.errors import Unsupported
from sandlease.server.e2b.envd import connect, files, filesystem, processes, watches
from sandlease.server.e2b.exchange import Call

VERSION = "0.6.4"
"""The SDKs decide by this number which features to ask for."""

methods = processes.service.methods | filesystem.service.methods | watches.service.methods


async def answer(call: Call, sandbox_id: str) -> Response:
    box, path = await call.tenant.connect(sandbox_id), call.request.scope["path"]
    if call.request.method == "POST" and path in methods:
        return await connect.answer(call, box, methods[path])
    if response := await files.routes.answer(call, box):
        return response
    raise Unsupported(f"Sandlease's envd has no route {call.request.method} {path!r:.100}")
