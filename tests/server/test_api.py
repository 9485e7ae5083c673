"""The HTTP API, as a client without our library uses it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.calls import create, events, listed, name_of, ok, refused, run, status
from tests.support.machine import running, sleeper
from tests.support.waiting import wait_until


def test_a_sandbox_runs_commands_and_moves_files_by_its_name(api):
    create(api, name="dev", env={"WHO": "you"}, setup="echo ready >state")
    ok(api.put("/v1/sandboxes/dev/files/content?path=a/b", content=bytes(range(256))))

    outcome = run(api, "dev", 'cat state -; echo "$WHO" >&2; exit 3', input="steady")
    assert (outcome["exit_code"], outcome["stdout"], outcome["stderr"]) == (
        3,
        "ready\nsteady",
        "you\n",
    )
    assert api.get("/v1/sandboxes/dev/files/content?path=a/b").content == bytes(range(256))
    assert refused(api.get("/v1/sandboxes/dev/files/content?path=none")) == (404, "ENOENT")

    ok(api.delete("/v1/sandboxes/dev"))
    assert status(api, "dev") == "deleted"
    assert refused(api.post("/v1/sandboxes/dev/commands", json={"command": "true"})) == (
        410,
        "SANDBOX_GONE",
    )


def test_a_process_streams_and_takes_input(api):
    path = f"/v1/sandboxes/{create(api)}/processes"
    with api.stream("POST", path, json={"command": ["cat"], "stdin": True}) as response:
        stream = events(response)
        process = f"{path}/{next(stream)['id']}"
        ok(api.post(f"{process}/stdin", content=b"\xff\x00"))
        assert next(stream) == {"type": "data", "stream": "stdout", "data": b"\xff\x00"}
        ok(api.delete(f"{process}/stdin"))
        assert [(event["type"], event["code"]) for event in stream] == [("exited", 0)]
    assert refused(api.delete(process)) == (404, "NOT_FOUND")


def test_a_timeout_is_enforced_and_a_hang_up_leaves_a_process_killable(api):
    sandbox, job = create(api), sleeper()
    assert run(api, sandbox, job, timeout=0.1)["timed_out"]
    assert not running(job)

    path = f"/v1/sandboxes/{sandbox}/processes"
    with api.stream("POST", path, json={"command": job}) as response:
        process = next(events(response))["id"]
    wait_until(lambda: running(job), "the job's start")
    ok(api.delete(f"{path}/{process}"))
    wait_until(lambda: not running(job), "the job's end")


def test_a_sandbox_has_a_deadline_unless_asked_and_goes_at_it(api):
    sandbox = ok(api.post("/v1/sandboxes"))
    assert 0 < sandbox["expires_in"] <= 300
    path = f"/v1/sandboxes/{sandbox['id']}"
    assert ok(api.put(f"{path}/deadline", json={"ttl": None}))["expires_at"] is None
    ok(api.put(f"{path}/deadline", json={"ttl": 0.1}))
    wait_until(lambda: status(api, sandbox["id"]) == "deleted", "the lease's end")
    assert ok(api.get(path))["end_reason"] == "expired"


def test_creates_with_one_key_make_one_sandbox_for_each_token(api, other):
    def attempt(client):
        request = {"json": {"setup": "sleep 0.2"}, "headers": {"Idempotency-Key": "once"}}
        return ok(client.post("/v1/sandboxes", **request))["id"]

    with ThreadPoolExecutor(5) as threads:
        (made,) = {*threads.map(attempt, [api] * 5), attempt(api)}
    assert [each["id"] for each in listed(api)] == [made]
    assert attempt(other) != made


def test_a_failed_create_leaves_its_key_free_and_its_cause_in_the_history(api):
    key = {"Idempotency-Key": "again"}
    failed = api.post("/v1/sandboxes", json={"name": "a", "setup": "echo why; exit 7"}, headers=key)
    assert refused(failed) == (422, "SETUP_FAILED")
    (error,) = ok(api.get("/v1/sandboxes/a/errors"))
    assert (error["code"], error["fatal"]) == ("SETUP_FAILED", True)
    assert ok(api.post("/v1/sandboxes", json={"name": "a"}, headers=key))["status"] == "running"


def test_destroying_a_name_ends_its_create_in_flight(api):
    job = sleeper()
    with ThreadPoolExecutor(1) as threads:
        wanted = {"name": "slow", "setup": " ".join(job)}
        creating = threads.submit(api.post, "/v1/sandboxes", json=wanted)
        wait_until(lambda: running(job), "the setup's start")
        ok(api.delete("/v1/sandboxes/slow"))
        assert not running(job)
        assert refused(creating.result()) == (410, "SANDBOX_GONE")


def walk(api, kind, **query):
    names, cursor = [], ""
    while cursor is not None:
        page = ok(api.get(f"/v1/{kind}", params={"page_size": 2, "cursor": cursor, **query}))
        assert len(page["items"]) == 2 or page["next_cursor"] is None
        names += [item["name"] for item in page["items"]]
        cursor = page["next_cursor"]
    return names


@pytest.mark.parametrize("kind", ["sandboxes", "pools", "snapshots", "drives"])
def test_every_list_pages_and_filters_past_another_tokens_things(api, other, kind):
    def make(client, name, labels):
        if kind == "pools":
            return client.put(f"/v1/pools/{name}", json={"size": 0, "labels": labels})
        path = f"/v1/sandboxes/{sources[client]}/snapshots" if sources else f"/v1/{kind}"
        return client.post(path, json={"name": name, "labels": labels})

    sources = {client: create(client) for client in (api, other) if kind == "snapshots"}
    for number in range(5):
        for client in (api, other):
            ok(make(client, f"n{number}", {"odd": str(number % 2), "any": "a=b & c"}))

    assert walk(api, kind) == ["n4", "n3", "n2", "n1", "n0"]
    assert walk(api, kind, label=["odd=0", "any=a=b & c"]) == ["n4", "n2", "n0"]
    assert refused(api.get(f"/v1/{kind}?cursor=nonsense")) == (400, "INVALID_ARGUMENT")
    assert refused(api.get(f"/v1/{kind}?lable=odd=0")) == (400, "INVALID_ARGUMENT")
    if kind == "sandboxes":
        ok(api.post("/v1/sandboxes/n1/pause"))
        ok(api.delete("/v1/sandboxes/n3"))
        assert walk(api, kind, status=["paused", "deleted"]) == ["n3", "n1"]
    if kind == "pools":
        assert walk(api, kind, status="draining") == []


def test_metrics_count_what_the_token_sees(api, other):
    create(api)
    create(other)
    ok(api.put("/v1/pools/idle", json={"size": 0}))
    lines = api.get("/metrics").text.splitlines()
    assert [line for line in lines if line.startswith("sandlease_sandboxes")] == [
        f'sandlease_sandboxes{{owner="{name_of(api)}",status="running"}} 1.0'
    ]
    assert 'sandlease_pool_members{pool="idle",state="ready"} 0.0' in lines
    assert any('_count{operation="create_sandbox",status="201"}' in line for line in lines)


def test_a_streamed_answer_is_counted_with_the_status_that_it_got(api):
    answer = api.get(f"/v1/sandboxes/{create(api)}/files/tree?path=missing")
    assert answer.status_code == 404
    assert '_count{operation="pack_folder",status="404"}' in api.get("/metrics").text
