"""The OpenAPI description of each route."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from sandlease.server.routes.routing import Route
from sandlease.wire import codec
from sandlease.wire.problems import Problem

Json = dict[str, Any]

_BINARY = {"type": "string", "format": "binary"}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "The same key and body get the first request's sandbox. Another is refused.",
    "schema": {"type": "string"},
}


class Schemas:
    """Collects the types that operations refer to."""

    def __init__(self) -> None:
        self.components: Json = {}

    def operation(self, route: Route) -> Json:
        types = route.types
        parameters: list[Json] = [
            {"name": part, "in": "path", "required": True, "schema": self._of(types[part])}
            for part in route.path_parts
        ]
        for field in msgspec.structs.fields(types["query"]) if "query" in types else ():
            schema = self._of(_without_none(field.type))
            parameters.append(
                {"name": field.name, "in": "query", "required": field.required, "schema": schema}
            )
        if route.idempotent:
            parameters.append(_IDEMPOTENCY_KEY)

        success: Json = {"description": "Success"}
        if route.streams or types["return"] is not NoneType:
            success |= self._content(route.streams or [(codec.JSON, types["return"])])
        failure = {"description": "Failure"} | self._content([(codec.JSON, Problem)])
        operation = {
            "parameters": parameters,
            "responses": {str(status_of(route)): success, "default": failure},
            "security": [{"token": []}],
        }
        if "body" in types or route.takes_bytes:
            body = (codec.BYTES, bytes) if route.takes_bytes else (codec.JSON, types["body"])
            operation["requestBody"] = self._content([body])
        return operation

    def _content(self, forms: Sequence[tuple[str, Any]]) -> Json:
        return {"content": {media: {"schema": self._of(kind)} for media, kind in forms}}

    def _of(self, kind: Any) -> Json:
        if kind is bytes:
            return _BINARY
        (schema,), components = msgspec.json.schema_components(
            [kind], ref_template="#/components/schemas/{name}"
        )
        self.components |= components
        return schema


def status_of(route: Route) -> int:
    return 204 if route.types["return"] is NoneType else route.status


def _without_none(kind: Any) -> Any:
    """A query can leave a value out, but has no null."""
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind
