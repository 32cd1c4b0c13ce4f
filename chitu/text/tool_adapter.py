"""Makes up for what a chat template lacks, or is particular about, where tools are concerned."""

import re
from collections.abc import Iterator
from hashlib import blake2b
from itertools import count, groupby, takewhile

from msgspec import structs

from chitu.text.conversation import Conversation, Function, Message, ToolConfig
from chitu.text.formats import TOOL_FORMATS, ToolFormat
from chitu.text.template import (
    CALL,
    CALLED,
    QUESTION,
    REPLY,
    RESULT,
    TOOL,
    Renderer,
    probe,
    tool_lines,
)

# A message, the result of each of its calls, and the results that answer none of them.
_Exchange = tuple[Message, list[Message | None], list[Message]]

_SEARCHED = re.compile(r"""(['"])([^'"]+)\1\s+(?:not\s+)?in\s""")  # as in `"/flag" in message`

_INSTRUCTIONS = """\
You can call the functions below. Each line describes one, with a JSON schema for its arguments.

{tools}

When a function would help, call it by writing this, with the real name and arguments:

{example}

Its result will come back in the next turn. When none would help, just answer."""


class ToolAdapter:
    """Gets tools, past calls and their results into the prompt.

    The template writes those that it supports in the format being parsed. The rest become text.
    """

    def __init__(
        self,
        template: Renderer,
        fmt: ToolFormat | None,
        *,
        source: str = "",
        takes_tools: bool = False,
    ) -> None:
        """With `takes_tools`, a failure on tools is the request's error, and no sign of support."""
        self.template = template
        self._format = fmt or TOOL_FORMATS["hermes"]
        signs = [fmt.trigger, fmt.sign or fmt.trigger] if fmt else [""]

        def shows(part: str, prompt: str) -> bool:
            return part in prompt and any(sign in prompt for sign in signs)

        def lists_tools(*messages: Message) -> bool:
            chat = Conversation(messages=list(messages), tool_config=ToolConfig(tools=(TOOL,)))
            prompt = probe(template, chat)
            return shows(TOOL.name, prompt) if prompt else takes_tools

        self._lists_tools = lists_tools(QUESTION)
        # A flag in the system message may replace all of the template's header, tools included.
        searched = {found[2] for found in _SEARCHED.finditer(source)} if self._lists_tools else ()
        self._flags_hiding_tools = [
            flag
            for flag in searched
            if not lists_tools(Message(role="system", content=flag), QUESTION)
        ]

        exchange = Conversation(messages=self._with_ids([QUESTION, CALLED, RESULT]))
        history = probe(template, exchange)
        # A template that wants JSON text either fails on a mapping or prints it as Python does.
        self._quote = "probe_value" not in history or "'probe_key'" in history
        history = probe(template, exchange, quote=self._quote) or history
        self._writes_calls = shows("probe_value", history)
        self.knows_tools = self._lists_tools or self._writes_calls
        # Many templates print any role, even one that their model has never seen.
        self._writes_results = self.knows_tools and RESULT.content in history

        def after(called: Message, *results: Message) -> str:
            chat = Conversation(messages=self._with_ids([QUESTION, called, *results]))
            return probe(template, chat, quote=self._quote) if self._writes_calls else ""

        twice = after(structs.replace(CALLED, tool_calls=[CALL, CALL]), RESULT, RESULT)
        self._one_call_each = self._writes_calls and twice.count("probe_value") < 2
        said = after(structs.replace(CALLED, content=REPLY.content), RESULT)
        self._misplaces_preamble = said.find(REPLY.content) > said.find(RESULT.content) >= 0

    def render(self, conversation: Conversation) -> str:
        messages, tool_config = self._with_ids(conversation.messages), conversation.tool_config
        if self._one_call_each:
            messages = _one_call_each(messages)
        if self._misplaces_preamble:
            messages = list(map(_preamble_as_reasoning, messages))
        if tool_config.tools and not self._lists_tools_with(messages):
            messages, tool_config = self._with_instructions(messages, tool_config), ToolConfig()
        if not self._writes_calls:
            messages = [self._calls_as_text(message) for message in messages]
        if not self._writes_results:
            messages = _results_as_text(messages)
        adapted = structs.replace(conversation, messages=messages, tool_config=tool_config)
        return self.template.render(adapted, quote_arguments=self._quote)

    def sample(self) -> str:
        """Prompts with every kind of turn. They show tags that the source builds from parts."""
        system = Message(role="system", content="?")
        reply = Message(role="assistant", content="?", reasoning_content="?")
        chats = [[QUESTION], [system, QUESTION], [QUESTION, reply, QUESTION, reply]]
        chats.append([QUESTION, CALLED, RESULT, reply, QUESTION])
        switches = [{"thinking": on, "enable_thinking": on} for on in (False, True)]
        return "".join(
            probe(
                self.template,
                Conversation(messages=messages, tool_config=tool_config, template_kwargs=kwargs),
                quote=self._quote,
            )
            for messages in chats
            for tool_config in (ToolConfig(), ToolConfig(tools=(TOOL,)))
            for kwargs in switches
        )

    def _with_ids(self, messages: list[Message]) -> list[Message]:
        pattern = self._format.call_id
        return _with_call_ids(messages, pattern) if pattern else messages

    def _lists_tools_with(self, messages: list[Message]) -> bool:
        systems = [message.content for message in takewhile(lambda m: m.role == "system", messages)]
        hidden = any(flag in text for flag in self._flags_hiding_tools for text in systems)
        return self._lists_tools and not hidden

    def _with_instructions(self, messages: list[Message], tool_config: ToolConfig) -> list[Message]:
        instructions = _INSTRUCTIONS.format(
            tools=tool_lines(tool_config.tools),
            example=self._format.write([Function("function_name", {"argument_name": "value"})]),
        )
        first, *rest = messages
        if first.role != "system":
            return [Message(role="system", content=instructions), *messages]
        return [structs.replace(first, content=f"{first.content}\n\n{instructions}"), *rest]

    def _calls_as_text(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        calls = self._format.write([call.function for call in message.tool_calls])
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


def _with_call_ids(messages: list[Message], pattern: str) -> list[Message]:
    """Gives calls ids of the model's own kind, and results their call's id, name and place.

    An id depends only on the calls before it, so a growing history keeps its cached prefix.
    """
    numbers, linked = count(), []

    def new_id(name: str) -> str:
        number = next(numbers)
        digest = blake2b(str(number).encode()).hexdigest()[:9]
        return pattern.format(name=name, number=number, digest=digest)

    for message, results, strays in _exchanges(messages):
        calls = [structs.replace(c, id=new_id(c.function.name)) for c in message.tool_calls]
        linked.append(structs.replace(message, tool_calls=calls))
        linked += [
            structs.replace(result, tool_call_id=call.id, name=call.function.name)
            for call, result in zip(calls, results, strict=True)
            if result
        ]
        linked += [structs.replace(s, tool_call_id=new_id(s.name or "unknown")) for s in strays]
    return linked


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls become successive turns, each followed by its result."""
    turns: list[Message] = []
    for message, results, strays in _exchanges(messages):
        if not message.tool_calls:
            turns.append(message)
        for call, result in zip(message.tool_calls, results, strict=True):
            turns += filter(None, [structs.replace(message, tool_calls=[call]), result])
            message = Message(role="assistant", content="")
        turns += strays
    return turns


def results_in_call_order(messages: list[Message]) -> list[Message]:
    """The order in which a ToolAdapter may leave them."""
    return [
        each
        for message, results, strays in _exchanges(messages)
        for each in (message, *results, *strays)
        if each
    ]


def _preamble_as_reasoning(message: Message) -> Message:
    """For a template that would put the text of a turn with calls after their results."""
    if not (message.tool_calls and message.content):
        return message
    thought = "\n\n".join(filter(None, [message.reasoning_content, message.content]))
    return structs.replace(message, content="", reasoning_content=thought)


def _exchanges(messages: list[Message]) -> Iterator[_Exchange]:
    """A result answers the call that has its id, or else the first that is left unanswered."""
    starts = [at for at, message in enumerate(messages) if not at or message.role != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        message, *following = messages[start:end]
        places: dict[str | None, list[int]] = {}
        for at, call in reversed(list(enumerate(message.tool_calls))):
            places.setdefault(call.id, []).append(at)
        results: list[Message | None] = [None] * len(message.tool_calls)
        unmatched = []
        for result in following:
            if waiting := places.get(result.tool_call_id):
                results[waiting.pop()] = result
            else:
                unmatched.append(result)
        others = iter(unmatched)
        yield message, [result or next(others, None) for result in results], list(others)
