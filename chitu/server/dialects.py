"""Every route that reads or writes text."""

from chitu.server import sglang, tokens
from chitu.server.anthropic import messages
from chitu.server.openai import chat, completions, responses

ROUTERS = [module.router for module in (chat, completions, responses, messages, sglang, tokens)]
