"""Where state and settings live."""

import os
from pathlib import Path

import platformdirs


def state_home() -> Path:
    chosen = os.environ.get("SANDLEASE_HOME")
    return Path(os.path.expanduser(chosen or platformdirs.user_state_dir("sandlease"))).resolve()


def settings_file() -> Path:
    chosen = os.environ.get("SANDLEASE_CONFIG")
    if chosen:
        return Path(os.path.expanduser(chosen))
    return platformdirs.user_config_path("sandlease") / "sandlease.toml"
