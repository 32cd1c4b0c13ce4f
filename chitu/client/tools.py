"""Checks the tools that a request offers, in whichever dialect it came."""

import re
from collections.abc import Sequence
from typing import Literal

from chitu.client.errors import RequestError
from chitu.text.conversation import Tool, Toolbox
from chitu.text.formats import NAME

Mode = Literal["none", "auto", "required"]


def offer(tools: Sequence[Tool], mode: Mode, name: str | None, *, parallel: bool) -> Toolbox:
    """With a `name`, the reply is one call to that tool. With `none`, the model sees no tools."""
    for tool in tools:
        if not re.fullmatch(NAME, tool.name):
            problem = f"A name has only letters, digits and _.:/-, and {tool.name!r} does not."
            raise RequestError(problem, "tools")
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise RequestError("Two tools have the same name.", "tools")
    if name is not None:
        if name not in by_name:
            raise RequestError(f"No tool is named {name!r}.", "tool_choice")
        return Toolbox(tools=tuple(tools), required=(by_name[name],), parallel=False)
    if mode == "none":
        return Toolbox()
    if mode == "required" and not tools:
        raise RequestError("It requires a call, and there are no tools.", "tool_choice")
    required = tuple(tools) if mode == "required" else ()
    return Toolbox(tools=tuple(tools), required=required, parallel=parallel)
