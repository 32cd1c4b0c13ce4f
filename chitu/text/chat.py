"""How one model chats: a conversation becomes its prompt, and the layout of its reply."""

from msgspec import structs

from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.text.conversation import Conversation
from chitu.text.formats import REASONING_FORMATS, TOOL_FORMATS, Layout, choose
from chitu.text.loading import Encoder
from chitu.text.template import ChatTemplate
from chitu.text.tokenizer import Tokenizer
from chitu.text.tool_prompt import ToolPrompt

_CUT = "CHITU_CONTINUES_HERE"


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
        self._prompt = None
        if isinstance(template, Encoder):
            self._prompt = ToolPrompt(template, self.calls)
        elif template:
            self._prompt = ToolPrompt(ChatTemplate(template, tokenizer.named_tokens), self.calls)

    def render(self, conversation: Conversation) -> str:
        if self._prompt is None:
            raise ChituError(
                "This model has no chat template. Send a plain prompt, or set models.chat_template."
            )
        if not conversation.continue_final_message:
            return self._prompt.render(conversation)
        # The message's own text can't show where it ends: `<` is also in `<|im_end|>`.
        *earlier, last = conversation.messages
        messages = [*earlier, structs.replace(last, content=last.content + _CUT)]
        marked = structs.replace(conversation, messages=messages, add_generation_prompt=False)
        prompt, found, _ = self._prompt.render(marked).rpartition(_CUT)
        if not found or last.tool_calls:
            raise ChituError("The final message does not end in text, so it can't be continued.")
        return prompt

    def layout(self, conversation: Conversation, prompt: str, *, structured: bool) -> Layout:
        """Whether the reply reasons is read from its prompt, whatever switch the template has."""
        reasoning, is_open = self.reasoning, False
        if reasoning and conversation.continue_final_message:
            begun = conversation.messages[-1].content
            is_open = begun.rfind(reasoning.open) > begun.rfind(reasoning.close)
            reasoning = reasoning if is_open else None
        elif reasoning:
            ending = prompt.rstrip()
            is_open = reasoning.always or ending.endswith(reasoning.open)
            reasoning = None if ending.endswith(reasoning.close) else reasoning
        toolbox = conversation.toolbox
        if toolbox.required and not (self._prompt and self._prompt.knows_tools):
            # A model that never learned to call never learned to stop calling.
            toolbox = structs.replace(toolbox, parallel=False)
        return Layout(
            reasoning=reasoning,
            reasoning_open=is_open,
            calls=self.calls if toolbox.tools else None,
            toolbox=toolbox,
            structured=structured,
        )
