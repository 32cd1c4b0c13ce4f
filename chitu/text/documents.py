"""Gets a chat's documents into its prompt, whether or not the template has a place for them."""

import re

from msgspec import structs

from chitu.text.conversation import Conversation, Document, Message
from chitu.text.probing import QUESTION, Renderer, probe


def place_documents(conversation: Conversation, template: Renderer) -> Conversation:
    """As the template's variable, or else as a user's words. Both are kept from control tokens."""
    documents, messages = conversation.documents, conversation.messages
    if not documents:
        return conversation
    if _shows_each(template, conversation):
        kwargs = conversation.template_kwargs | {"documents": documents}
        return structs.replace(conversation, documents=[], template_kwargs=kwargs)
    listed = (_as_text(number, document) for number, document in enumerate(documents, 1))
    text = "\n\n".join(["Use these documents where they help.", *listed, "[End of documents]"])
    at = next((at for at, said in enumerate(messages) if said.role != "system"), len(messages))
    lead, rest = messages[:at], messages[at:]
    if rest and rest[0].role == "user":
        rest[0] = structs.replace(rest[0], content=f"{text}\n\n{rest[0].content}")
    else:
        rest.insert(0, Message(role="user", content=text))
    return structs.replace(conversation, documents=[], messages=lead + rest)


def _shows_each(template: Renderer, conversation: Conversation) -> bool:
    """A template reads the keys that it knows, and these documents may have others."""
    shapes = dict.fromkeys(map(tuple, conversation.documents))
    samples = [dict.fromkeys(keys, f"probe_document_{n}") for n, keys in enumerate(shapes)]
    kwargs = conversation.template_kwargs | {"documents": samples}
    prompt = probe(template, Conversation(messages=[QUESTION], template_kwargs=kwargs))
    return len(set(re.findall(r"probe_document_\d+", prompt))) >= len(samples)


def _as_text(number: int, document: Document) -> str:
    lines = (f"{key}: {value}" for key, value in document.items())
    return "\n".join([f"[Document {number}]", *lines])
