"""What `docker login` or `podman login` saved, in a file or in a credential helper."""

import base64
import os
import re
import subprocess
from pathlib import Path

import msgspec
from msgspec import Struct

from sandlease.errors import CredentialsRejected
from sandlease.host.paths import path_to_read
from sandlease.images.reference import DOCKER_HUB

_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_TIMEOUT = 60  # A keychain may ask its user first.


class Credentials(Struct, frozen=True):
    username: str = ""
    password: str = ""
    identity_token: str = ""

    def __repr__(self) -> str:
        return f"Credentials(username={self.username!r})"


class _Login(Struct):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _Config(Struct, rename="camel"):
    auths: dict[str, _Login] | None = None
    cred_helpers: dict[str, str] | None = None
    creds_store: str | None = None


class _HelperReply(Struct, rename="pascal"):
    username: str
    secret: str


def docker_folder() -> Path:
    return path_to_read(os.environ.get("DOCKER_CONFIG") or "~/.docker")


def config_home() -> Path:
    return path_to_read(os.environ.get("XDG_CONFIG_HOME") or "~/.config")


def find_credentials(registry: str, repository: str = "") -> Credentials | None:
    """Raises `CredentialsRejected` if there is none and a file or helper is broken. This blocks."""
    name = f"{registry}/{repository}".rstrip("/")
    broken = None
    for path in (docker_folder() / "config.json", *_auth_files()):
        try:
            if found := _find_in(path, name):
                return found
        except CredentialsRejected as error:
            broken = broken or error
    if broken:
        raise broken
    return None


def _auth_files() -> list[Path]:
    """Those of Podman, Buildah and Skopeo, in their own order."""
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    folder = Path(runtime, "containers") if runtime else Path(f"/run/containers/{os.getuid()}")
    first = Path(os.environ.get("REGISTRY_AUTH_FILE") or folder / "auth.json")
    return list(filter(os.path.isfile, (first, config_home() / "containers/auth.json")))


def _find_in(path: Path, name: str) -> Credentials | None:
    registry = name.partition("/")[0]
    try:
        text = path.read_text("utf-8-sig").strip()
        config = msgspec.json.decode(text or "{}", type=_Config)
        helpers = {_host(key): helper for key, helper in (config.cred_helpers or {}).items()}
        helper = helpers.get(registry, config.creds_store)
        if helper and (found := _ask_helper(helper, registry)):
            return found
        # Docker ignores a key's path. To the others it is a namespace, and the longest wins.
        covered = _host if path == docker_folder() / "config.json" else _namespace
        logins = [(covered(key), login) for key, login in (config.auths or {}).items()]
        for prefix, login in sorted(logins, key=lambda each: -len(each[0])):
            if not f"{name}/".startswith(f"{prefix}/"):
                continue
            if login.auth:
                pair = base64.b64decode(login.auth).decode()
                login.username, _, login.password = pair.partition(":")
            if login.password or login.identitytoken:
                return Credentials(login.username, login.password, login.identitytoken)
    except FileNotFoundError:
        pass
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise CredentialsRejected(f"{path} can't be read: {error}") from None
    return None


def _namespace(key: str) -> str:
    path = "" if "://" in key else key.partition("/")[2]
    return f"{_host(key)}/{path}".rstrip("/")


def _host(key: str) -> str:
    """Keys are bare hosts, or URLs where an older Docker wrote them."""
    host = re.sub(r"^https?://", "", key.lower()).partition("/")[0]
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def _ask_helper(name: str, registry: str) -> Credentials | None:
    program = f"docker-credential-{name}"
    server = _HUB_KEY if registry == DOCKER_HUB else registry
    try:
        done = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_TIMEOUT
        )
        if done.returncode == 0:
            reply = msgspec.json.decode(done.stdout, type=_HelperReply)
            if reply.username == "<token>":
                return Credentials(identity_token=reply.secret)
            return Credentials(reply.username, reply.secret) if reply.secret else None
        reason = (done.stdout + done.stderr).decode(errors="replace").strip()
        if "credentials not found" in reason:
            return None
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        reason = str(error)
    raise CredentialsRejected(f"the credential helper {program} failed: {reason:.300}")
