"""A misspelt restriction or filter is refused, since passing over it would give more."""

import pytest

from tests.server.calls import listed, ok, secret_of

MOUNT = {"drive": "data", "target": "/data", "readonly": True}


@pytest.mark.parametrize(
    ("line", "body", "named"),
    [
        ("POST /v1/sandboxes", {"drives": [MOUNT]}, "readonly"),
        ("PUT /v1/pools/p", {"drives": [MOUNT]}, "readonly"),
        ("POST /v1/drives", {"name": "b", "rules": [{"readOnly": True}]}, "readOnly"),
        ("POST /v1/drives", {"name": "b", "rules": [{"label": {"a": "b"}}]}, "label"),
        ("POST /sandboxes", {"volumeMounts": [{"name": "data", "path": "/d", "ro": 1}]}, "`ro`"),
        ("POST /sandboxes", {"network": {"deny_out": ["0.0.0.0/0"]}}, "deny_out"),
        ("POST /sandboxes", {"allowInternetAccess": False}, "allow_internet_access"),
        ("GET /v1/sandboxes?label=run", None, "KEY=VALUE"),
        ("GET /v1/sandboxes?label=run=1&label=run=2", None, "two values"),
    ],
)
def test_it_is_refused_by_name(api, line, body, named):
    ok(api.post("/v1/drives", json={"name": "data"}))
    answer = api.request(*line.split(), json=body, headers={"X-API-Key": secret_of(api)})
    assert (answer.status_code, named in answer.text) == (400, True)
    assert listed(api) == []
