"""How one model chats: a conversation becomes its prompt, and the layout of its reply."""

from msgspec import structs

from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.text.conversation import Conversation
from chitu.text.formats import REASONING_FORMATS, TOOL_FORMATS, Layout, choose
from chitu.text.template import ChatTemplate
from chitu.text.tokenizer import Tokenizer
from chitu.text.tool_prompt import ToolPrompt


class ChatFormat:
    def __init__(self, model: ModelConfig, tokenizer: Tokenizer, template: str | None) -> None:
        # A model that shows no sign of any format is asked for the one that is most widely known.
        evidence = [template or "", " ".join(tokenizer.added), TOOL_FORMATS["hermes"].trigger]
        self.calls = choose(
            TOOL_FORMATS, "models.tool_call_parser", model.tool_call_parser, evidence
        )
        self.reasoning = choose(
            REASONING_FORMATS, "models.reasoning_parser", model.reasoning_parser, evidence
        )
        self._prompt = None
        if template:
            self._prompt = ToolPrompt(ChatTemplate(template, tokenizer.named_tokens), self.calls)

    def render(self, conversation: Conversation) -> str:
        if self._prompt is None:
            raise ChituError(
                "This model has no chat template. Send a plain prompt, or set models.chat_template."
            )
        if not conversation.continue_final_message:
            return self._prompt.render(conversation)
        closed = self._prompt.render(structs.replace(conversation, add_generation_prompt=False))
        begun = conversation.messages[-1].content
        for kept in (begun, begun.strip()):  # some templates trim a message
            if kept and kept in closed:
                return closed[: closed.rindex(kept) + len(kept)]
        raise ChituError("The final message has no text in the prompt, so it can't be continued.")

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
