"""The provider's settings, and what follows from them alone."""

import re
from dataclasses import field
from typing import Literal, get_args

from sandlease.contract import Provider
from sandlease.errors import InvalidArgument, InvalidSettings, Unsupported
from sandlease.model.spec import Isolation
from sandlease.model.units import Seconds, parse_capacity

_LEVELS: tuple[Isolation, ...] = get_args(Isolation)


class Settings(Provider):
    kubeconfig: str | None = None
    """By default $KUBECONFIG, then ~/.kube/config, then the service account of this pod."""
    context: str | None = None
    namespace: str | None = None
    enforces_network_policy: bool = False
    """Every cluster accepts a NetworkPolicy, but only some obey it, and none says which it is."""

    image: str = "python:3.13-slim"
    """For a sandbox that names none."""
    image_pull_secrets: list[str] = field(default_factory=list)
    run_as: str | None = None
    """A "UID:GID" for every pod, as the `restricted` Pod Security Standard needs."""
    runtime_classes: dict[Isolation, str] = field(default_factory=dict)
    """The RuntimeClass that gives each level of `isolation`."""
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[dict[str, str | int]] = field(default_factory=list)
    wait_for_nodes: bool = False
    """Wait for an autoscaler, in place of failing, when no node can take a pod."""
    nameservers: list[str] = field(default_factory=list)
    """The addresses of resolvers to use in place of the cluster's."""

    storage_class: str | None = None
    drive_size: str = "10GiB"
    drive_access_mode: Literal["ReadWriteOnce", "ReadWriteMany"] = "ReadWriteOnce"

    keep_finished: Seconds = 300
    """Seconds for which the cluster keeps the Job of a dead sandbox, and so its cause of death."""
    create_timeout: Seconds = 300.0  # It includes the node's pull.
    rolling_deadline: Seconds | None = 600.0
    settling_time: Seconds = 10.0

    def __post_init__(self) -> None:
        self.pod_ids = None if self.run_as is None else _parse_ids(self.run_as)
        try:
            self.drive_bytes = parse_capacity(
                self.drive_size, "the kubernetes provider's drive_size"
            )
        except InvalidArgument as error:
            raise InvalidSettings(str(error)) from None

    def runtime_for(self, least: Isolation) -> tuple[Isolation, str | None]:
        """The weakest level on offer that is strong enough, and its RuntimeClass."""
        for level in _LEVELS[_LEVELS.index(least) :]:
            if level == "process" or level in self.runtime_classes:
                return level, self.runtime_classes.get(level)
        raise Unsupported(
            f"isolation={least!r} needs a RuntimeClass. Name the cluster's in the provider's "
            f'settings: runtime_classes = {{ {least} = "NAME" }}'
        )


def _parse_ids(text: str) -> tuple[int, int]:
    if not (ids := re.fullmatch(r"([1-9][0-9]{0,9})(?::([0-9]{1,10}))?", text.strip())):
        raise InvalidSettings(
            "the kubernetes provider's run_as must be numeric and not root, "
            f"such as '1000:1000', not {text!r:.80}"
        )
    return int(ids[1]), int(ids[2] or ids[1])
