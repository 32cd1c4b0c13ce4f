"""How one model chats: a conversation becomes its prompt, and the layout of its reply."""

import re
import secrets

from msgspec import structs

from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.text.control import Escaper, control_tokens
from chitu.text.conversation import Conversation, Message, ToolConfig
from chitu.text.deepseek import Wording
from chitu.text.fitting import FittedTurns, ToolPrompt, place_documents
from chitu.text.formats import REASONING_FORMATS, TOOL_FORMATS, ReplyLayout, choose
from chitu.text.loading import Encoder
from chitu.text.template import ChatTemplate
from chitu.text.tokenizer import Tokenizer

# MERGED chitu.text.billing_header
# Claude Code begins its system prompt with a line for Anthropic's accounts, which keeps changing.
#
# Proxies pass it on in any dialect, and may join it to the text that follows.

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


# MERGED chitu.text.chat
# How one model chats: a conversation becomes its prompt, and the layout of its reply.


class ChatFormat:
    def __init__(
        self, model: ModelConfig, tokenizer: Tokenizer, template: str | Encoder | None
    ) -> None:
        source = template.dialect.markup if isinstance(template, Encoder) else template
        # A model that shows no sign of any format is asked for the one that is most widely known.
        evidence = [source or "", " ".join(tokenizer.added), TOOL_FORMATS["hermes"].trigger]
        self.calls = choose(
            TOOL_FORMATS, "models.tool_call_parser", model.tool_call_parser, evidence
        )
        self.reasoning = choose(
            REASONING_FORMATS, "models.reasoning_parser", model.reasoning_parser, evidence
        )
        self._prompt, written = None, [source or ""]
        if isinstance(template, Encoder):
            self._prompt = ToolPrompt(FittedTurns(template), self.calls, takes_tools=True)
            written += template.wording.strings if isinstance(template.wording, Wording) else []
        elif template:
            turns = FittedTurns(ChatTemplate(template, tokenizer.named_tokens))
            self._prompt = ToolPrompt(turns, self.calls)
        self._tokenizer = tokenizer
        self._escaper = None
        if self._prompt and not model.control_tokens_in_messages:
            control = control_tokens(tokenizer, " ".join([*written, self._prompt.sample()]))
            self._escaper = Escaper(tokenizer, control, source or "")

    def render(self, conversation: Conversation) -> str:
        """The prompt for people to read. Only `encode` can tell its control tokens from text."""
        return self.unescape(self.render_escaped(conversation))

    def render_escaped(self, conversation: Conversation) -> str:
        listed = ToolConfig(tools=conversation.tool_config.listed)
        conversation = without_billing_header(structs.replace(conversation, tool_config=listed))
        if self._prompt:
            conversation = place_documents(conversation, self._prompt.template)
        try:
            return self._render(
                self._escaper.escape(conversation) if self._escaper else conversation
            )
        except ChituError as error:  # a template's complaint may quote a message
            raise ChituError(self.unescape(str(error))) from error

    def unescape(self, escaped: str) -> str:
        return self._escaper.unescape(escaped) if self._escaper else escaped

    def encode(self, escaped: str, *, add_special_tokens: bool) -> list[int]:
        encoder = self._escaper or self._tokenizer
        return encoder.encode(escaped, add_special_tokens=add_special_tokens)

    def layout(self, conversation: Conversation, prompt: str, *, structured: bool) -> ReplyLayout:
        """Whether the reply reasons is read from its prompt, whatever switch the template has."""
        reasoning, is_open = self.reasoning, False
        if reasoning and conversation.continue_final_message:
            last = conversation.messages[-1]
            begun = "" if self._escaper and last.is_untrusted else last.content
            is_open = begun.rfind(reasoning.open) > begun.rfind(reasoning.close)
            reasoning = reasoning if is_open else None
        elif reasoning:
            ending = prompt.rstrip()
            if ending.endswith((reasoning.open, reasoning.close)) and any(
                message.is_untrusted and message.content.rstrip().endswith(ending[-1])
                for message in conversation.messages
            ):  # the tag may be a message's
                ending = self.render_escaped(conversation).rstrip()
            is_open = reasoning.always or ending.endswith(reasoning.open)
            reasoning = None if ending.endswith(reasoning.close) else reasoning
        tool_config = conversation.tool_config
        if tool_config.required and not (self._prompt and self._prompt.knows_tools):
            # A model that never learned to call never learned to stop calling.
            tool_config = structs.replace(tool_config, parallel=False)
        return ReplyLayout(
            reasoning=reasoning,
            reasoning_open=is_open,
            calls=self.calls if tool_config.tools else None,
            tool_config=tool_config,
            structured=structured,
        )

    def _render(self, conversation: Conversation) -> str:
        if self._prompt is None:
            raise ChituError(
                "This model has no chat template. Send a plain prompt, or set models.chat_template."
            )
        if not conversation.continue_final_message:
            return self._prompt.render(conversation)
        # The message's own text can't show where it ends: `<` is also in `<|im_end|>`.
        cut = secrets.token_hex(16)
        *earlier, last = conversation.messages
        messages = [*earlier, structs.replace(last, content=last.content + cut)]
        marked = structs.replace(conversation, messages=messages, add_generation_prompt=False)
        prompt, found, _ = self._prompt.render(marked).rpartition(cut)
        if not found or last.tool_calls:
            raise ChituError("The final message does not end in text, so it can't be continued.")
        return prompt
