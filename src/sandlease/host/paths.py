"""Where state and settings live."""

import os
from pathlib import Path

import platformdirs


def state_home() -> Path:
    chosen = os.environ.get("SANDLEASE_HOME")
    return (
        Path(chosen).expanduser().resolve() if chosen else platformdirs.user_state_path("sandlease")
    )


def settings_file() -> Path:
    chosen = os.environ.get("SANDLEASE_CONFIG")
    if chosen:
        return Path(chosen).expanduser()
    return platformdirs.user_config_path("sandlease") / "sandlease.toml"
