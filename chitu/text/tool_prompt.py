"""Gets tools, past calls and their results into the prompt, whatever the template leaves out."""

from itertools import groupby

import msgspec
from msgspec import structs

from chitu.text.conversation import Conversation, Function, Message, Toolbox
from chitu.text.formats import TOOL_FORMATS, ToolFormat, to_json
from chitu.text.probing import CALLED, QUESTION, RESULT, TOOL, Renderer, probe

_INSTRUCTIONS = """\
You can call the functions below. Each line describes one, with a JSON schema for its arguments.

{tools}

When a function would help, call it by writing this, with the real name and arguments:

{example}

Its result will come back in the next turn. When none would help, just answer."""


class ToolPrompt:
    """Leaves to the template what it writes in the format that is parsed, and words the rest."""

    def __init__(
        self, template: Renderer, form: ToolFormat | None, *, takes_tools: bool = False
    ) -> None:
        """If it is known that it `takes_tools`, its failure on them is an error to pass on."""
        self.template = template
        self._form = form or TOOL_FORMATS["hermes"]
        trigger = form.trigger if form else ""

        offer = probe(template, Conversation(messages=[QUESTION], toolbox=Toolbox(tools=(TOOL,))))
        self._lists_tools = TOOL.name in offer and trigger in offer if offer else takes_tools

        exchange = Conversation(messages=[QUESTION, CALLED, RESULT])
        history = probe(template, exchange)
        # One that wants text either fails on a mapping or prints it as Python does.
        self._quote = "probe_value" not in history or "'probe_value'" in history
        history = probe(template, exchange, quote=self._quote) or history
        self._writes_calls = "probe_value" in history and trigger in history
        self.knows_tools = self._lists_tools or self._writes_calls
        # Many templates print any role, even one that their model has never seen.
        self._writes_results = self.knows_tools and RESULT.content in history

    def render(self, conversation: Conversation) -> str:
        messages, toolbox = conversation.messages, conversation.toolbox
        if toolbox.tools and not self._lists_tools:
            messages, toolbox = self._with_instructions(messages, toolbox), Toolbox()
        if not self._writes_calls:
            messages = [self._calls_as_text(message) for message in messages]
        if not self._writes_results:
            messages = _results_as_text(messages)
        adapted = structs.replace(conversation, messages=messages, toolbox=toolbox)
        return self.template.render(adapted, quote_arguments=self._quote)

    def sample(self) -> str:
        """Prompts with every kind of turn, which show even markers that are put together."""
        system = Message(role="system", content="?")
        reply = Message(role="assistant", content="?", reasoning_content="?")
        chats = [[QUESTION], [system, QUESTION], [QUESTION, reply, QUESTION, reply]]
        chats.append([QUESTION, CALLED, RESULT, reply, QUESTION])
        switches = [{"thinking": on, "enable_thinking": on} for on in (False, True)]
        return "".join(
            probe(
                self.template,
                Conversation(messages=messages, toolbox=toolbox, template_kwargs=kwargs),
                quote=self._quote,
            )
            for messages in chats
            for toolbox in (Toolbox(), Toolbox(tools=(TOOL,)))
            for kwargs in switches
        )

    def _with_instructions(self, messages: list[Message], toolbox: Toolbox) -> list[Message]:
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(to_json(msgspec.to_builtins(tool)) for tool in toolbox.tools),
            example=self._form.write([Function("function_name", {"argument_name": "value"})]),
        )
        first, *rest = messages
        if first.role != "system":
            return [Message(role="system", content=instructions), *messages]
        return [structs.replace(first, content=f"{first.content}\n\n{instructions}"), *rest]

    def _calls_as_text(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        calls = self._form.write([call.function for call in message.tool_calls])
        content = f"{message.content}\n{calls}" if message.content else calls
        return structs.replace(message, content=content, tool_calls=[])


def _results_as_text(messages: list[Message]) -> list[Message]:
    """Each run of results becomes one turn of the user's, so that roles still alternate."""
    turns: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        if role == "tool":
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            turns.append(Message(role="user", content="\n".join(results)))
        else:
            turns += run
    return turns
