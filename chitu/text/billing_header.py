"""Claude Code begins its system prompt with a line for Anthropic's accounts, which keeps changing.

Proxies pass it on in any dialect, and may join it to the text that follows.
"""

import re

from msgspec import structs

from chitu.text.conversation import Conversation, Message

_HEADER = re.compile(r"\s*+x-anthropic-billing-header:(?: *+[\w.-]++=[^;\s]*+;?)*+\s*")


def without_billing_header(conversation: Conversation) -> Conversation:
    """Left in, it would keep every request from the prefix cache."""
    messages: list[Message] = []
    for message in conversation.messages:
        if not (message.role == "system" and (header := _HEADER.match(message.content))):
            messages.append(message)
        elif rest := message.content[header.end() :]:
            messages.append(structs.replace(message, content=rest))
    return structs.replace(conversation, messages=messages or [Message(role="system", content="")])
