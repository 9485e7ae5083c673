from concurrent.futures import ThreadPoolExecutor

from tests.server.calls import listed, ok, refused, secret_of
from tests.support.waiting import wait_until


def test_a_key_gives_no_sandbox_of_another_name_while_the_first_is_being_made(api):
    def create(name):
        body = {"name": name, "setup": "sleep 600"}
        return api.post("/v1/sandboxes", json=body, headers={"Idempotency-Key": "one"})

    with ThreadPoolExecutor() as threads:
        first = threads.submit(create, "first")
        try:
            wait_until(lambda: listed(api), "the start of the first create")
            assert refused(create("second")) == (409, "NAME_TAKEN")
        finally:
            ok(api.delete("/v1/sandboxes/first"))
        assert refused(first.result()) == (410, "SANDBOX_GONE")


def test_a_key_gives_its_sandbox_only_to_the_same_request(api):
    def send(path="/v1/sandboxes", **body):
        return api.post(path, json=body, headers={"Idempotency-Key": "one"})

    made = ok(send(network="public", env={"A": "1", "B": "2"}))["id"]
    assert ok(send(env={"B": "2", "A": "1"}, network="public", ttl=300))["id"] == made
    ok(api.put("/v1/pools/p", json={"size": 0}))
    for answer in (
        send(network="none", env={"A": "1", "B": "2"}),
        send(network="public", env={"A": "1", "B": "3"}),
        send("/v1/pools/p/claims"),
    ):
        assert refused(answer) == (409, "NAME_TAKEN")
    assert [each["id"] for each in listed(api)] == [made]


def test_e2bs_creates_compare_their_bodies_too(api):
    headers = {"Idempotency-Key": "one", "X-API-Key": secret_of(api)}
    statuses = [
        api.post("/sandboxes", json={"allow_internet_access": each}, headers=headers).status_code
        for each in (True, True, False)
    ]
    assert (statuses, len(listed(api))) == ([201, 201, 409], 1)
