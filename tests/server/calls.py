"""Short forms of the requests that many tests make."""

import base64
import json


def ok(response):
    assert response.is_success, f"{response.status_code} {response.text}"
    return response.json() if response.content else None


def refused(response):
    return response.status_code, response.json()["code"]


def create(api, **options):
    return ok(api.post("/v1/sandboxes", json=options))["id"]


def run(api, sandbox, command, **options):
    return ok(api.post(f"/v1/sandboxes/{sandbox}/commands", json={"command": command, **options}))


def status(api, sandbox):
    return ok(api.get(f"/v1/sandboxes/{sandbox}"))["status"]


def listed(api, kind="sandboxes", **query):
    return ok(api.get(f"/v1/{kind}", params=query))["items"]


def events(response):
    for line in response.iter_lines():
        event = json.loads(line)
        if event["type"] != "heartbeat":
            yield event | ({"data": base64.b64decode(event["data"])} if "data" in event else {})


def name_of(api):
    return ok(api.get("/v1/server"))["token"]


def secret_of(api):
    return api.headers["Authorization"].removeprefix("Bearer ")
