"""Turns a request into a model's prompt, and tells from the prompt how to parse the reply."""

import re
import secrets

from msgspec import Struct, structs

from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.text import harmony
from chitu.text.control_tokens import ControlTokenEscaper, control_tokens
from chitu.text.conversation import Conversation, Document, Message, ToolConfig
from chitu.text.deepseek import EncoderStrings
from chitu.text.formats import (
    NEXT_MESSAGE,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReplyLayout,
    select_format,
)
from chitu.text.loading import Encoder
from chitu.text.role_adapter import RoleAdapter
from chitu.text.template import QUESTION, ChatTemplate, Renderer, probe
from chitu.text.tokenizer import Tokenizer
from chitu.text.tool_adapter import ToolAdapter

# Claude Code begins its system prompt with a billing line that changes with each request.
# Proxies pass it on through any API, and may join it to the text that follows.
_BILLING_HEADER = re.compile(r"\s*+x-anthropic-billing-header:(?: *+[\w.-]++=[^;\s]*+;?)*+\s*")

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# What stands before the prefix, between it and the suffix, and after that.
INFILL_FORMATS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite 3
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
)
# A model may end the middle with any of these, though a chat's EOS is another token.
_INFILL_ENDS = (
    *("<fim_pad>", "<filename>", "<reponame>", "<file_sep>", "<repo_name>", "<|end_of_text|>"),
    *("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|endoftext|>", "<|EOT|>"),
)


class ChatFormat:
    """One model's chat template, tool format and reasoning format.

    A prompt is rendered escaped, so that `encode` can tell the template's control tokens from
    the same characters in a message. See `control_tokens`.
    """

    def __init__(
        self, model: ModelConfig, tokenizer: Tokenizer, template: str | Encoder | None
    ) -> None:
        source = template.spec.markup if isinstance(template, Encoder) else template or ""
        # A model that shows no sign of any format is asked for the one that is most widely known.
        sources = [source, " ".join(tokenizer.added), TOOL_FORMATS["hermes"].trigger]
        self.calls = select_format(
            TOOL_FORMATS, "models.tool_call_parser", model.tool_call_parser, sources
        )
        self.reasoning = select_format(
            REASONING_FORMATS, "models.reasoning_parser", model.reasoning_parser, sources
        )
        self._is_harmony = all(tag in source for tag in TOOL_FORMATS["harmony"].detect_by)
        self._adapter, written = None, [source]
        if isinstance(template, Encoder):
            self._adapter = ToolAdapter(RoleAdapter(template), self.calls, takes_tools=True)
            if isinstance(template.strings, EncoderStrings):
                written += template.strings.constants
        elif template:
            roles = RoleAdapter(ChatTemplate(template, tokenizer.named_tokens))
            self._adapter = ToolAdapter(roles, self.calls, source=source)
        self._efforts = [
            effort
            for effort in (self.reasoning.efforts if self.reasoning else ())
            if self._adapter and _takes_effort(self._adapter.template, effort)
        ]
        self._tokenizer = tokenizer
        self._escaper = None
        if self._adapter and not model.control_tokens_in_messages:
            sample = self._adapter.sample()
            control = control_tokens(tokenizer, " ".join([*written, sample]))
            self._escaper = ControlTokenEscaper(tokenizer, control, source, sample)

    def render(self, conversation: Conversation) -> str:
        """The prompt for people to read. To tokenize it, use `render_escaped` and `encode`."""
        return self.unescape(self.render_escaped(conversation))

    def render_escaped(self, conversation: Conversation) -> str:
        listed = ToolConfig(tools=conversation.tool_config.listed)
        conversation = _without_billing_header(structs.replace(conversation, tool_config=listed))
        if self._efforts:
            conversation = _with_nearest_effort(conversation, self._efforts)
        if self._adapter:
            conversation = _place_documents(conversation, self._adapter.template)
        try:
            return self._render(
                self._escaper.escape(conversation) if self._escaper else conversation
            )
        except ChituError as error:  # a template's error may quote a message
            raise ChituError(self.unescape(str(error))) from error

    def unescape(self, escaped: str) -> str:
        return self._escaper.unescape(escaped) if self._escaper else escaped

    def encode(self, escaped: str, *, add_special_tokens: bool) -> list[int]:
        encoder = self._escaper or self._tokenizer
        return encoder.encode(escaped, add_special_tokens=add_special_tokens)

    def layout(self, conversation: Conversation, prompt: str, *, structured: bool) -> ReplyLayout:
        """How to parse the reply. Templates' switches vary, so the prompt tells if it reasons."""
        reasoning, is_open = self.reasoning, False
        if reasoning and conversation.continue_final_message:
            last = conversation.messages[-1]
            begun = "" if self._escaper and last.is_untrusted else last.content
            is_open = begun.rfind(reasoning.open) > begun.rfind(reasoning.close)
            reasoning = reasoning if is_open else None
        elif reasoning and not reasoning.channels:
            ending = prompt.rstrip()
            if ending.endswith((reasoning.open, reasoning.close)) and any(
                message.is_untrusted and message.content.rstrip().endswith(ending[-1])
                for message in conversation.messages
            ):  # the tag may be a message's
                ending = self.render_escaped(conversation).rstrip()
            is_open = reasoning.always or ending.endswith(reasoning.open)
            reasoning = None if ending.endswith(reasoning.close) else reasoning
        tool_config = conversation.tool_config
        if tool_config.required and not (self._adapter and self._adapter.knows_tools):
            # A model that was not trained on tools would go on calling until its token limit.
            tool_config = structs.replace(tool_config, parallel=False)
        if self.calls and not self.calls.parallel:
            tool_config = structs.replace(tool_config, parallel=False)
        return ReplyLayout(
            reasoning=reasoning,
            reasoning_open=is_open,
            calls=self.calls if tool_config.tools else None,
            tool_config=tool_config,
            structured=structured,
        )

    def _render(self, conversation: Conversation) -> str:
        if self._adapter is None:
            raise ChituError(
                "This model has no chat template. Send a plain prompt, or set models.chat_template."
            )
        if self._is_harmony:
            conversation = harmony.for_template(conversation)
        if not conversation.continue_final_message:
            prompt = self._adapter.render(conversation)
            is_off = conversation.template_kwargs.get("enable_thinking") is False
            if self._is_harmony and is_off and prompt.endswith("<|start|>assistant"):
                # The template has no switch, so the reply begins with its reasoning over.
                return prompt + REASONING_FORMATS["harmony"].open + NEXT_MESSAGE
            return prompt
        # A random marker finds the message's end. Its own text can't: `<` is also in `<|im_end|>`.
        cut = secrets.token_hex(16)
        *earlier, last = conversation.messages
        messages = [*earlier, structs.replace(last, content=last.content + cut)]
        marked = structs.replace(conversation, messages=messages, add_generation_prompt=False)
        prompt, found, _ = self._adapter.render(marked).rpartition(cut)
        if not found or last.tool_calls:
            raise ChituError("The final message does not end in text, so it can't be continued.")
        return prompt


class Infill(Struct, frozen=True):
    prefix: str
    suffix: str
    add_special_tokens: bool


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer, markers: tuple[str, str, str]) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        names = [name for name in (*markers, *_INFILL_ENDS) if name in tokenizer.added]
        self._control = control_tokens(tokenizer, " ".join(names))
        self.ends = frozenset(tokenizer.added[name] for name in names)

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "InfillFormat | None":
        matching = (markers for markers in INFILL_FORMATS if tokenizer.added.keys() >= set(markers))
        return next((cls(tokenizer, markers) for markers in matching), None)

    def render(self, infill: Infill) -> str:
        return "".join(self._parts(infill))

    def encode(self, infill: Infill) -> list[int]:
        """Both texts are someone's file, so nothing in them becomes a control token."""
        return self._tokenizer.encode_parts(
            self._parts(infill), self._control, add_special_tokens=infill.add_special_tokens
        )

    def _parts(self, infill: Infill) -> list[str]:
        first, second, last = self._markers
        return ["", first, infill.prefix, second, infill.suffix, last, ""]


def _without_billing_header(conversation: Conversation) -> Conversation:
    """Left in, the header would make every request miss the prefix cache."""
    messages: list[Message] = []
    for message in conversation.messages:
        if not (message.role == "system" and (header := _BILLING_HEADER.match(message.content))):
            messages.append(message)
        elif rest := message.content[header.end() :]:
            messages.append(structs.replace(message, content=rest))
    return structs.replace(conversation, messages=messages or [Message(role="system", content="")])


def _takes_effort(template: Renderer, effort: str) -> bool:
    kwargs = {"reasoning_effort": effort}
    return bool(probe(template, Conversation(messages=[QUESTION], template_kwargs=kwargs)))


def _with_nearest_effort(conversation: Conversation, efforts: list[str]) -> Conversation:
    """For a template that knows only some efforts, and has no other switch."""
    kwargs = conversation.template_kwargs
    effort = kwargs.get("reasoning_effort")
    if effort is None and isinstance(on := kwargs.get("enable_thinking"), bool):
        effort = "medium" if on else "none"
    if effort not in _EFFORTS:
        return conversation
    enough = (each for each in _EFFORTS[_EFFORTS.index(effort) :] if each in efforts)
    kwargs = kwargs | {"reasoning_effort": next(enough, efforts[-1])}
    return structs.replace(conversation, template_kwargs=kwargs)


def _place_documents(conversation: Conversation, template: Renderer) -> Conversation:
    """Passes them to the template if it shows them all, or else puts them in a user message."""
    documents, messages = conversation.documents, conversation.messages
    if not documents:
        return conversation
    if _shows_documents(template, conversation):
        kwargs = conversation.template_kwargs | {"documents": documents}
        return structs.replace(conversation, documents=[], template_kwargs=kwargs)
    listed = (_document_text(number, document) for number, document in enumerate(documents, 1))
    text = "\n\n".join(["Use these documents where they help.", *listed, "[End of documents]"])
    at = next(
        (at for at, message in enumerate(messages) if message.role != "system"), len(messages)
    )
    lead, rest = messages[:at], messages[at:]
    if rest and rest[0].role == "user":
        rest[0] = structs.replace(rest[0], content=f"{text}\n\n{rest[0].content}")
    else:
        rest.insert(0, Message(role="user", content=text))
    return structs.replace(conversation, documents=[], messages=lead + rest)


def _shows_documents(template: Renderer, conversation: Conversation) -> bool:
    """A template reads the keys that it knows, and these documents may have others."""
    shapes = dict.fromkeys(map(tuple, conversation.documents))
    samples = [dict.fromkeys(keys, f"probe_document_{n}") for n, keys in enumerate(shapes)]
    kwargs = conversation.template_kwargs | {"documents": samples}
    prompt = probe(template, Conversation(messages=[QUESTION], template_kwargs=kwargs))
    return len(set(re.findall(r"probe_document_\d+", prompt))) >= len(samples)


def _document_text(number: int, document: Document) -> str:
    lines = (f"{key}: {value}" for key, value in document.items())
    return "\n".join([f"[Document {number}]", *lines])
