"""Turns a kubeconfig's user into what a request carries. All of it blocks, so use a thread."""

import contextlib
import math
import os
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from sandlease.errors import CredentialsRejected, InvalidSettings
from sandlease.providers.kubernetes.kubeconfig import Cluster, Plugin, Target

_PLUGIN_TIMEOUT = 60
_TOKEN_FILE_LIFE = 60  # The kubelet replaces a pod's token well before it expires.


class Credentials(Struct, frozen=True):
    tls: ssl.SSLContext
    headers: dict[str, str]
    stale_at: float


class _Issued(Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _PluginAnswer(Struct):
    status: _Issued


def log_in(target: Target) -> Credentials:
    user = target.user
    try:
        token, stale_at = user.token, math.inf
        certificate = _content(user.client_certificate_data, user.client_certificate)
        key = _content(user.client_key_data, user.client_key)
        if user.token_file:
            token, stale_at = Path(user.token_file).read_text(), time.time() + _TOKEN_FILE_LIFE
        elif user.exec and not token:
            issued = _run_plugin(user.exec, target.cluster)
            token = issued.token
            certificate = issued.client_certificate_data.encode() or certificate
            key = issued.client_key_data.encode() or key
            if issued.expiration_timestamp:
                stale_at = issued.expiration_timestamp.timestamp() - 10
        tls = _tls_context(target.cluster, certificate, key)
    except (OSError, UnicodeError) as error:
        raise InvalidSettings(
            f"can't load the kubeconfig's credentials for {target.cluster.server}: {error}"
        ) from None
    return Credentials(tls, {"Authorization": f"Bearer {token.strip()}"} if token else {}, stale_at)


def _content(data: bytes | None, path: str | None) -> bytes:
    return data or (Path(path).read_bytes() if path else b"")


def _authority(cluster: Cluster) -> bytes:
    return _content(cluster.certificate_authority_data, cluster.certificate_authority)


def _tls_context(cluster: Cluster, certificate: bytes, key: bytes) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if cluster.insecure_skip_tls_verify:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    elif authority := _authority(cluster):
        with _nameless_file(authority) as path:
            tls.load_verify_locations(path)
    else:
        tls.load_default_certs()
    if certificate:
        with _nameless_file(certificate) as chain, _nameless_file(key or certificate) as private:
            # Without a password, OpenSSL would prompt for one.
            tls.load_cert_chain(chain, private, password="")
    return tls


@contextlib.contextmanager
def _nameless_file(content: bytes) -> Iterator[str]:
    """`ssl` reads keys only from a path. This one can't outlive the process.

    It is good for one read, since on macOS every open of it shares one offset.
    """
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"


def _run_plugin(plugin: Plugin, cluster: Cluster) -> _Issued:
    spec: dict[str, Any] = {"interactive": False}
    if plugin.provide_cluster_info:
        spec["cluster"] = msgspec.structs.replace(
            cluster, certificate_authority=None, certificate_authority_data=_authority(cluster)
        )
    question = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    env = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
    env["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(question).decode()
    try:
        answer = subprocess.run(
            [plugin.command, *(plugin.args or ())],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PLUGIN_TIMEOUT,
            check=True,
        )
        return msgspec.json.decode(answer.stdout, type=_PluginAnswer).status
    except OSError as error:
        problem = f"can't be run: {error.strerror}. {plugin.install_hint or ''}"
    except subprocess.TimeoutExpired:
        problem = f"didn't answer in {_PLUGIN_TIMEOUT} s. If it needs a login, run kubectl first"
    except subprocess.CalledProcessError as error:
        problem = f"exited with {error.returncode}: {error.stderr[-500:].decode(errors='replace')}"
    except msgspec.DecodeError as error:
        problem = f"printed no ExecCredential: {error}"
    raise CredentialsRejected(f"the kubeconfig's plugin {plugin.command} {problem.strip()}")
