"""From each kind of config that a task may give to the options of `Sandbox.create`."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from inspect_ai.util import (
    ComposeBuild,
    ComposeConfig,
    ComposeService,
    is_compose_yaml,
    parse_compose_yaml,
)
from pydantic import BaseModel, Field, JsonValue

from sandlease import Image, InvalidArgument, Unsupported

_TRANSLATED = {"image", "build", "working_dir", "user", "environment", "network_mode", "command"}
_LIMITS = {"cpus", "mem_limit", "pids_limit"}
# These only tune how Docker keeps a container up.
_WITHOUT_EFFECT = {"init", "tty", "stdin_open", "stop_grace_period", "pull_policy", "x_default"}
_IDLES = re.compile(r"(\S*/)?(tail -f /dev/null|sleep infinity)")


class SandleaseConfig(BaseModel, frozen=True, extra="allow"):
    """Any spec options, such as `image`, `setup` and `network`. Inspect logs them as JSON."""

    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    def __init__(self, **options: JsonValue) -> None:
        super().__init__(**options)

    def __hash__(self) -> int:
        return hash(frozenset(self.__pydantic_extra__))


def options_of(config: BaseModel | str | None) -> dict[str, Any]:
    if config is None:
        return {}
    if isinstance(config, SandleaseConfig):
        return config.model_dump()
    if isinstance(config, ComposeConfig):
        return _from_compose(config, Path())
    if isinstance(config, BaseModel):
        raise InvalidArgument(f"{type(config).__name__} is another sandbox's: use SandleaseConfig")
    if is_compose_yaml(config):
        return _from_compose(parse_compose_yaml(config), Path(config).parent)
    # Inspect leaves a path relative when it lies in the folder that the eval was started from.
    return {"image": Path(config) if os.path.isfile(config) else config}


def _from_compose(config: ComposeConfig, folder: Path) -> dict[str, Any]:
    if len(config.services) != 1:
        raise Unsupported(
            f"the Compose file has {len(config.services)} services, and Sandlease runs just one: "
            "use the docker sandbox for this task"
        )
    (service,) = config.services.values()
    if refused := _untranslatable(service):
        raise Unsupported(
            f"Sandlease can't honour the Compose service's {', '.join(refused)}: "
            "take that out, or describe the sandbox with a SandleaseConfig"
        )
    # With `internal: true` there, the task means to have no way out.
    if service.network_mode is None and (config.networks or {}).get("default"):
        raise Unsupported(
            "Sandlease can't honour the Compose file's settings for the default network: "
            "take them out, and for no network give the service `network_mode: none`"
        )
    pids = int(service.pids_limit or -1)
    return {
        "cpus": service.cpus,
        # To Compose, "1gb" is as binary as "1g".
        "memory": service.mem_limit and service.mem_limit.lower().removesuffix("b"),
        "pids": pids if pids > 0 else None,
        "image": _image(service, folder),
        "workdir": service.working_dir,
        "user": service.user,
        "env": _environment(service.environment or {}),
        "network": "none" if service.network_mode == "none" else "public",
    }


def _untranslatable(service: ComposeService) -> list[str]:
    given = service.model_dump(exclude_none=True, exclude=set(service.extensions))
    refused = sorted(given.keys() - _TRANSLATED - _LIMITS - _WITHOUT_EFFECT)
    command = service.command
    if command and not _IDLES.fullmatch(
        command if isinstance(command, str) else shlex.join(command)
    ):
        refused.append("command")
    if service.network_mode not in (None, "none", "bridge"):
        refused.append("network_mode")
    return refused + [f"variable in {key}" for key, value in given.items() if "$" in str(value)]


def _image(service: ComposeService, folder: Path) -> Image | None:
    build = ComposeBuild(context=service.build) if isinstance(service.build, str) else service.build
    if build:
        context = folder / (build.context or ".")
        return Image.from_context(context, dockerfile=build.dockerfile or "Dockerfile")
    return Image.from_registry(service.image) if service.image else None


def _environment(given: list[str] | dict[str, str | None]) -> dict[str, str]:
    """As in Compose, a name with no value takes this process's, if it has one."""
    if isinstance(given, list):
        split = (entry.partition("=") for entry in given)
        given = {name: value if has_value else None for name, has_value, value in split}
    return {
        name: os.environ[name] if value is None else value
        for name, value in given.items()
        if value is not None or name in os.environ
    }
