"""`sandlease mcp`."""

import importlib.util
from typing import Any

import click

from sandlease.cli.options import spec_options
from sandlease.errors import Unsupported


@click.command()
@spec_options
def mcp(spec: dict[str, Any]) -> None:
    """Give a model a sandbox, as an MCP server over stdio.

    The sandbox ends with the server. The model can't change any of the options.
    """
    if not (importlib.util.find_spec("mcp") and importlib.util.find_spec("mcp.server.mcpserver")):
        raise Unsupported("this needs version 2 of the MCP SDK: pip install '.[mcp]' in a checkout")
    from sandlease.integrations.mcp import build_server

    build_server(**spec).run("stdio")
