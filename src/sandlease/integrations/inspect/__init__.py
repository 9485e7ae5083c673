"""`inspect eval --sandbox sandlease`. Importing this registers the sandbox type."""

from sandlease.integrations.inspect.config import SandleaseConfig
from sandlease.integrations.inspect.environment import SandleaseEnvironment

__all__ = ["SandleaseConfig", "SandleaseEnvironment"]
