from concurrent.futures import ThreadPoolExecutor

from tests.server.calls import listed, ok, refused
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
