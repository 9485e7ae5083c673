import re

import pytest

from tests.local.kernel import init_of, kill_and_wait
from tests.server.browser import chromium
from tests.server.calls import create, name_of, ok, secret_of, status
from tests.support.requirements import require_modules

require_modules("playwright")
from playwright.sync_api import expect  # noqa: E402

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, server):
    """Fails the test for a script's error, a blocked resource or a request to anywhere else."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda each: each.url.startswith(server.url) or faults.append(each.url))
        assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
        yield page
    assert faults == []


def sign_in(page, secret):
    page.get_by_label("Token").fill(secret)
    page.get_by_role("button", name="Sign in").click()


def test_it_needs_a_token_and_lets_go_of_a_revoked_one(page, server, api):
    sign_in(page, "wrong é")
    expect(page.locator("#sign-in-problem")).to_contain_text("unknown")
    sign_in(page, secret_of(api))
    expect(page.get_by_text("No sandbox matches.")).to_be_visible()
    server.tokens.revoke(name_of(api))
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    expect(page.locator("#fleet")).to_be_hidden()


def test_it_lists_filters_explains_and_destroys(page, server, api, other):
    create(other, name="foreign")
    good = create(api, name="good", ttl=7200, labels={"run": "7", "note": MARKUP})
    kill_and_wait(init_of(create(api, name="broken"), server.home))
    sign_in(page, secret_of(api))
    rows = page.locator("#sandboxes tr")
    expect(rows).to_contain_text(["broken", "good"])
    expect(rows).to_have_count(2)
    expect(rows.last.locator("td")).to_contain_text(["running", name_of(api), MARKUP, "in 1h 5"])
    expect(page.locator("#fleet img, #sandboxes b")).to_have_count(0)

    page.get_by_label("Status").select_option("failed")
    expect(rows).to_have_text([re.compile("^broken")])
    rows.click()
    expect(page.locator("#timeline li")).to_contain_text(["Created", "VM_EXITED, fatal"])

    page.get_by_label("Status").select_option("Live")
    page.get_by_label("Labels").fill("run=7")
    expect(rows).to_have_text([re.compile("^good")])
    rows.click()
    expect(page.locator("#detail-name")).to_have_text("good")
    page.locator("#destroy").click()
    page.get_by_role("button", name="Keep it").click()
    assert status(api, good) == "running"
    page.locator("#destroy").click()
    page.locator("#confirm").click()
    expect(page.locator("#timeline li").last).to_contain_text("It was destroyed.")
    expect(rows).to_have_count(0)
    assert status(api, good) == "deleted"


def test_a_pools_chart_follows_its_claims(page, api):
    ok(api.put("/v1/pools/ci", json={"size": 2}))
    sign_in(page, secret_of(api))
    legend = page.locator(".pool .legend span")
    expect(legend).to_have_text(["2 ready", "0 claimed"])
    ok(api.post("/v1/pools/ci/claims"))
    expect(legend).to_have_text(["2 ready", "1 claimed"])
    # Of the chart's height of 100, each member is 25, and the top is 0.
    expect(page.locator("path.claimed:not(.area)")).to_have_attribute("d", re.compile(r"V75\.00$"))
    expect(page.locator("path.ready:not(.area)")).to_have_attribute("d", re.compile(r"V50\.00$"))
