"""The token store that the release wrote still opens. Never write the fixture anew."""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sandlease import InvalidSettings
from sandlease.server.tokens import Tokens
from tests.support.requirements import require_programs
from tests.support.server import SANDLEASE

RELEASED = Path(__file__).parent / "formats/tokens-1.json"
# What `sandlease token create` printed when it made the fixture. They open nothing else.
ALICE = "e2b_5a8b8d9d13afc84c2454206d5f151caed17c5750"
OPS = "e2b_b4c3667166f96641a53732fbbbd87de3ba49f3a4"
REVOKED = "e2b_b0e7a8f9e41d8f6ccfa646163764a0b328335ebc"


@pytest.fixture
def store(tmp_path):
    (tmp_path / "server").mkdir()
    return Path(shutil.copy(RELEASED, tmp_path / "server/tokens.json"))


@pytest.mark.parametrize("changed", [False, True], ids=["as it was", "after a change"])
def test_the_released_store_opens_whole(store, tmp_path, changed):
    if changed:
        Tokens(tmp_path).create("bob")
    tokens, released = Tokens(tmp_path), json.loads(RELEASED.read_text())
    alice, ops = tokens.find(ALICE), tokens.find(OPS)

    assert (alice.name, alice.admin, alice.max_sandboxes) == ("alice", False, 20)
    assert (ops.name, ops.admin, ops.max_sandboxes) == ("ops", True, 256)
    assert tokens.find(REVOKED) is None
    assert not tokens.is_new
    # E2B's access tokens and signed URLs are derived from these two.
    assert tokens.signing_key() == base64.b64decode(released["signing_key"])
    assert [f"{token.created_at:%Y-%m-%dT%H:%M:%S.%fZ}" for token in (alice, ops)] == [
        token["created_at"] for token in released["tokens"].values()
    ]
    assert changed or store.read_bytes() == RELEASED.read_bytes()


def test_a_newer_store_is_refused_and_left_alone(store, tmp_path):
    newer = json.dumps(json.loads(store.read_text()) | {"version": 2})
    store.write_text(newer)
    with pytest.raises(InvalidSettings, match="upgrade Sandlease"):
        Tokens(tmp_path).create("bob")
    assert store.read_text() == newer


def test_a_change_is_on_disk_before_it_is_acknowledged(tmp_path):
    require_programs("strace")
    home, trace = tmp_path / "home", tmp_path / "trace"
    watch = ["strace", "-fy", "-e", "trace=fsync,/^rename", "-o", trace]
    env = os.environ | {"SANDLEASE_HOME": str(home)}
    for change in ("create", "revoke"):
        subprocess.run([*watch, *SANDLEASE, "token", change, "alice"], env=env, check=True)
        before, _, after = trace.read_text().partition(f'{home}/server/tokens.json"')
        assert "tokens.new>)" in before
        for folder in (home / "server", home, tmp_path):
            assert f"<{folder}>)" in after
