"""Checks the tools that a request offers, in whichever dialect it came."""

import re
from collections.abc import Sequence
from typing import Literal

from chitu.client.errors import RequestError
from chitu.text.conversation import Tool, Toolbox
from chitu.text.formats import NAME

Mode = Literal["none", "auto", "required"]


def offer(
    tools: Sequence[Tool], mode: Mode, names: Sequence[str] | None, *, parallel: bool
) -> Toolbox:
    """With `names`, the model sees all and may call only those. With `none`, it sees no tools."""
    for tool in tools:
        if not re.fullmatch(NAME, tool.name):
            problem = f"A name has only letters, digits and _.:/-, and {tool.name!r} does not."
            raise RequestError(problem, "tools")
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise RequestError("Two tools have the same name.", "tools")
    for name in names or ():
        if name not in by_name:
            raise RequestError(f"No tool is named {name!r}.", "tool_choice")
    chosen = tuple(tools if names is None else map(by_name.__getitem__, dict.fromkeys(names)))
    if mode == "required":
        if not chosen:
            raise RequestError("It requires a call, and there are no tools.", "tool_choice")
        return Toolbox(tools=tuple(tools), required=chosen, parallel=parallel)
    if mode == "none" or not chosen:
        return Toolbox()
    allowed = chosen if len(chosen) < len(tools) else ()
    return Toolbox(tools=tuple(tools), allowed=allowed, parallel=parallel)
