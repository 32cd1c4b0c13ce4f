"""Every route that reads or writes text."""

from chitu.server.openai import chat, completions

ROUTERS = [chat.router, completions.router]
