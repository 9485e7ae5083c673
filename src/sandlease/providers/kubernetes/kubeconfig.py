"""Which cluster to talk to and as whom, by kubectl's rules. Reads files, never the network.

The Python client libraries do this too, but copy the private key to a temporary file that
outlives a killed process, and killed processes are our everyday case.
"""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import Struct

from sandlease.errors import InvalidSettings, Unsupported
from sandlease.host.paths import path_to_read

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

T = TypeVar("T")


class Cluster(Struct, rename="kebab", omit_defaults=True):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: bytes | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class Variable(Struct):
    name: str
    value: str


class Plugin(Struct, rename="camel"):
    """A program that prints credentials, as EKS, GKE and AKS use."""

    api_version: str
    command: str
    args: list[str] | None = None
    env: list[Variable] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool = False


class User(Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = msgspec.field(name="tokenFile", default=None)
    client_certificate: str | None = None
    client_certificate_data: bytes | None = None
    client_key: str | None = None
    client_key_data: bytes | None = None
    exec: Plugin | None = None


class Target(Struct):
    cluster: Cluster
    user: User
    namespace: str
    kubeconfig: str | None = None
    context: str | None = None


class _Context(Struct):
    cluster: str
    user: str = ""
    namespace: str = ""


_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
# Ignoring one of these would act as somebody else than kubectl does.
_UNSUPPORTED = ("auth-provider", "username", "as", "as-groups", "as-uid")


def find_target(kubeconfig: str | None, context: str | None, namespace: str | None) -> Target:
    listed = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [path_to_read(part).absolute() for part in listed.split(os.pathsep) if part]
    if found := [path for path in paths if path.is_file()]:
        target = _from_files(found, context)
    elif kubeconfig or context:
        raise Unsupported(f"the kubeconfig {listed} doesn't exist")
    elif "KUBERNETES_SERVICE_HOST" in os.environ and (SERVICE_ACCOUNT / "token").is_file():
        target = _from_service_account()
    else:
        raise Unsupported(
            f"no cluster is configured: {listed} doesn't exist and this is no pod. "
            "Set KUBECONFIG, or the provider's `kubeconfig`"
        )
    target.cluster.server = target.cluster.server.rstrip("/")
    if "://" not in target.cluster.server:
        target.cluster.server = f"https://{target.cluster.server}"
    target.namespace = namespace or target.namespace or "default"
    return target


def _from_service_account() -> Target:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return Target(
        Cluster(
            server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
            certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"),
        ),
        User(token_file=str(SERVICE_ACCOUNT / "token")),
        (SERVICE_ACCOUNT / "namespace").read_text().strip(),
    )


def _from_files(paths: list[Path], chosen: str | None) -> Target:
    listed = os.pathsep.join(map(str, paths))
    where = f"the kubeconfig {listed}"
    entries: dict[tuple[str, str], dict[str, Any]] = {}
    for path in paths:  # The first file to define a name wins.
        current, defined = _read(path)
        chosen = chosen or current
        entries = defined | entries

    def entry(kind: str, name: str, shape: type[T]) -> T:
        if (kind, name) not in entries:
            known = ", ".join(sorted(other for of, other in entries if of == kind)) or "none"
            raise InvalidSettings(f"{where} has no {kind} {name!r} (it has: {known})")
        try:
            return msgspec.convert(entries[kind, name], shape)
        except msgspec.ValidationError as error:
            raise InvalidSettings(f"the {kind} {name!r} in {where} is wrong: {error}") from None

    if not chosen:
        raise Unsupported(
            f"{where} has no current context. Choose one with `kubectl config use-context`, "
            "or with the provider's `context`"
        )
    context = entry("context", chosen, _Context)
    for field in _UNSUPPORTED:
        if entries.get(("user", context.user), {}).get(field):
            raise Unsupported(
                f"the user {context.user!r} in {where} has `{field}`, which isn't supported. "
                "Use a token, a client certificate or an `exec` plugin"
            )
    user = entry("user", context.user, User) if context.user else User()
    return Target(
        entry("cluster", context.cluster, Cluster), user, context.namespace, listed, chosen
    )


def _read(path: Path) -> tuple[str | None, dict[tuple[str, str], dict[str, Any]]]:
    """One file's current context and its entries by kind and name, with paths made absolute."""
    try:
        document = yaml.safe_load(path.read_bytes()) or {}
        entries = {
            (kind, str(item["name"])): item.get(kind) or {}
            for kind in ("cluster", "context", "user")
            for item in document.get(f"{kind}s") or ()
        }
        for entry in entries.values():
            for field in _PATHS:
                if entry.get(field):
                    entry[field] = str(path.parent / entry[field])
            if (plugin := entry.get("exec")) and "/" in plugin["command"]:
                plugin["command"] = str(path.parent / plugin["command"])
        return document.get("current-context"), entries
    except OSError as error:
        raise InvalidSettings(f"can't read the kubeconfig {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        # The parser's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        raise InvalidSettings(f"the kubeconfig {path} is not valid YAML{line}") from None
    except (AttributeError, KeyError, TypeError):
        raise InvalidSettings(
            f"{path} is no kubeconfig: it must list named `clusters`, `contexts` and `users`"
        ) from None
