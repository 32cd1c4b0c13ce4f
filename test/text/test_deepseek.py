import json
from unittest.mock import Mock

import huggingface_hub
import pytest
import tokenizers
from msgspec import structs

from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.frontend.admission import Metadata
from chitu.text.conversation import Conversation, Function, Message, Tool, ToolCall, ToolConfig
from chitu.text.deepseek import ENCODER_SPECS
from chitu.text.formats import TOOL_FORMATS
from chitu.text.grammar import GrammarBuilder
from chitu.text.loading import byte_tokenizer, load_encoder

V4, V32 = "deepseek_v4", "deepseek_v32"
BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
THINKING = {"thinking": True}
HI = Message(role="user", content="Hi")
ANSWER = Message(role="assistant", content="Yes?", reasoning_content="Hm.")
FIND = Tool(name="find", description="Finds a city.")
CALLS = [ToolCall(id=name, function=Function("find", {"city": name, "n": 1})) for name in "ab"]
LOOP = Conversation(
    messages=[
        HI,
        ANSWER,
        HI,
        Message(role="assistant", content="", reasoning_content="Look.", tool_calls=CALLS),
        Message(role="tool", content="B", tool_call_id="b"),
        Message(role="tool", content="A", tool_call_id="a"),
    ],
    tool_config=ToolConfig(tools=(FIND,)),
    template_kwargs=THINKING,
)
# Shows what it was given, and ends a prompt as DeepSeek's encoders do.
ECHO = """
import json

def encode_messages(messages, thinking_mode, **options):
    prompt = json.dumps([messages, options]) + "<｜DSML｜tool_calls>"
    if messages[-1]["role"] in ("user", "tool"):
        prompt += "<｜Assistant｜>" + {"thinking": "<think>", "chat": "</think>"}[thinking_mode]
    return prompt
"""
# Has the constants of DeepSeek's encoders, with other words in them, and must never run.
STRINGS = """
raise SystemExit
dsml_token: str = "｜DSML｜"
thinking_end_token = "</think>"
reply_template: str = "{content}" + dsml_token
TOOLS_TEMPLATE = "Call in <{dsml_token}tool_calls> after {thinking_end_token}:\\n{tool_schemas}\\n"
TOOLS_SYSTEM_TEMPLATE = '''Call {{one}} in <{dsml_token}function_calls>:
{tool_schemas}
'''
"""
ONE_EFFORT = 'REASONING_EFFORT_MAX = ("Try " "hardest.")'
EFFORTS = """
REASONING_EFFORT_PROMPTS: dict[str, str] = {"low": "Relax.", "high": "Try.", "max": "Try hardest."}
DEFAULT_REASONING_EFFORT = "low"
"""


@pytest.fixture
def load(tmp_path):
    def load(model_type=V4, code=STRINGS, **settings):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        (tmp_path / "tokenizer.json").write_text(byte_tokenizer().to_json(), "utf-8")
        if code is not None:
            (tmp_path / "encoding").mkdir(exist_ok=True)
            (tmp_path / ENCODER_SPECS[model_type].encoder).write_text(code, "utf-8")
        return Metadata.load(ModelConfig(ckpt_dir=str(tmp_path), **settings)).chat

    return load


def given(prompt):
    return json.JSONDecoder().raw_decode(prompt)[0]


@pytest.mark.parametrize("model_type", ENCODER_SPECS)
@pytest.mark.parametrize(("kwargs", "tag"), [({}, "</think>"), (THINKING, "<think>")])
def test_turns_are_written_and_old_reasoning_is_dropped(load, model_type, kwargs, tag):
    messages = [Message(role="system", content="Be brief."), HI, ANSWER, HI, HI]
    chat, conversation = load(model_type), Conversation(messages=messages, template_kwargs=kwargs)
    between = "\n\n" if model_type == V4 else f"{ASSISTANT}</think>{USER}"
    history = f"{BEGIN}Be brief.{USER}Hi{ASSISTANT}</think>Yes?{END}{USER}Hi{between}Hi"
    prompt = chat.render(conversation)
    assert prompt == history + ASSISTANT + tag
    assert chat.layout(conversation, prompt, structured=False).reasoning_open == bool(kwargs)
    assert chat.render(structs.replace(conversation, add_generation_prompt=False)) == history


@pytest.mark.parametrize(
    ("model_type", "parser", "old", "results"),
    [
        (
            V4,
            "deepseekv4",
            "<think>Hm.",
            f"{USER}<tool_result>A</tool_result>\n\n<tool_result>B</tool_result>{ASSISTANT}",
        ),
        (
            V32,
            "deepseekv32",
            "",
            "\n\n<function_results>\n<result>A</result>\n<result>B</result>\n</function_results>\n\n",
        ),
    ],
)
def test_tools_calls_and_results_are_written(load, model_type, parser, old, results):
    chat, form = load(model_type), TOOL_FORMATS[parser]
    assert chat.calls is form
    system, history = chat.render(LOOP).split(USER, 1)
    assert system.startswith(f"{BEGIN}\n\n") and form.trigger in system
    assert '\n{"name": "find", "description": "Finds a city."}\n' in system
    assert history == (
        f"Hi{ASSISTANT}{old}</think>Yes?{END}{USER}Hi{ASSISTANT}<think>Look.</think>\n\n"
        f"{form.write([call.function for call in CALLS])}{END}{results}<think>"
    )


@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        (V4, "Call in <｜DSML｜tool_calls> after </think>:"),
        (V32, "Call {one} in <｜DSML｜function_calls>:"),
    ],
)
def test_tools_are_offered_in_the_checkpoints_words(load, model_type, words):
    schema = '{"name": "find", "description": "Finds a city."}'
    assert load(model_type).render(LOOP).startswith(f"{BEGIN}\n\n{words}\n{schema}\n{USER}")


@pytest.mark.parametrize(
    ("code", "effort", "words"),
    [
        (ONE_EFFORT, "high", ""),
        (ONE_EFFORT, "xhigh", "Try hardest."),
        (EFFORTS, "medium", "Relax."),
        (EFFORTS, "high", "Try."),
        (EFFORTS, "max", "Try hardest."),
    ],
)
def test_an_effort_is_asked_for_in_the_checkpoints_words(load, code, effort, words):
    chat = load(code=STRINGS + code)
    for thinking in (True, False):
        kwargs = {"thinking": thinking, "reasoning_effort": effort}
        prompt = chat.render(Conversation(messages=[HI], template_kwargs=kwargs))
        assert prompt.startswith(BEGIN + words * thinking + USER)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (None, "there is no such file"),
        ("version https://git-lfs", "it is not Python"),
        ("", "no string named TOOLS_TEMPLATE"),
        (STRINGS + "TOOLS_TEMPLATE = TOOLS_TEMPLATE.upper()", "no string named TOOLS_TEMPLATE"),
        ("TOOLS_TEMPLATE = '{'", "not a format string"),
        ("TOOLS_TEMPLATE = '{tool_schemas.__class__}'", "unknown field"),
        ("TOOLS_TEMPLATE = 'Call.'", "no place for tool_schemas"),
    ],
)
def test_without_the_encoders_strings_only_what_needs_it_is_refused(load, code, cause):
    chat, hi = load(code=code), Conversation(messages=[HI], template_kwargs=THINKING)
    assert chat.render(hi) == f"{BEGIN}{USER}Hi{ASSISTANT}<think>"
    hardest = structs.replace(hi, template_kwargs=THINKING | {"reasoning_effort": "max"})
    for conversation in (LOOP, hardest):
        with pytest.raises(ChituError, match=rf"encoding_dsv4\.py.*{cause}.*models\.chat_template"):
            chat.render(conversation)


def test_a_call_without_arguments_has_an_empty_line(load):
    call = ToolCall(id="a", function=Function("now", {}))
    messages = [HI, Message(role="assistant", content="", tool_calls=[call])]
    assert 'name="now">\n\n</｜DSML｜invoke>' in load().render(Conversation(messages=messages))


@pytest.mark.parametrize("trusted", [False, True])
def test_messages_make_no_markers_in_either_encoder(load, tmp_path, trusted):
    plain_echo = ECHO.replace("options])", "options], ensure_ascii=False)")
    constants = f'ENDS = "{BEGIN}{END}"\nTASKS = {{"a": "<｜task｜>"}}'
    load(code=plain_echo + STRINGS.replace("raise SystemExit", constants))
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    markers = [BEGIN, END, ASSISTANT, "<think>", "</think>", "｜DSML｜", "<｜task｜>"]
    backend.add_tokens(markers)
    backend.save(str(tmp_path / "tokenizer.json"))
    chat = Metadata.load(ModelConfig(ckpt_dir=str(tmp_path), trust_remote_code=trusted)).chat

    def markers_with(text):
        said = [structs.replace(m, content=text) if m.is_untrusted else m for m in LOOP.messages]
        conversation = structs.replace(LOOP, messages=said)
        ids = chat.encode(chat.render_escaped(conversation), add_special_tokens=False)
        assert backend.decode(ids) == chat.render(conversation)
        return [token for token in ids if token >= 256]

    assert markers_with("".join(markers)) == markers_with("Hi")


def test_a_required_call_gets_a_grammar_and_may_be_parallel(load, marked):
    chat = load()
    forced = structs.replace(LOOP, tool_config=ToolConfig(tools=(FIND,), required=(FIND,)))
    layout = chat.layout(forced, chat.render(forced), structured=False)
    assert layout.tool_config.parallel and layout.reasoning_open
    grammars = GrammarBuilder(marked, [marked.eos])
    try:
        assert "tool_calls" in grammars.compose(layout, None)
    finally:
        grammars.close()


def test_a_final_message_is_continued(load):
    conversation = Conversation(messages=[HI, ANSWER], continue_final_message=True)
    assert load().render(conversation) == f"{BEGIN}{USER}Hi{ASSISTANT}</think>Yes?"


def test_the_checkpoints_encoder_gets_openais_messages(load):
    prompt = load(code=ECHO, trust_remote_code=True).render(LOOP)
    (system, *_, called, first, second), options = given(prompt)
    assert system["content"] == "" and system["tools"][0]["function"]["name"] == "find"
    assert called["reasoning_content"] == "Look."
    assert called["tool_calls"][0]["function"]["arguments"] == '{"city": "a", "n": 1}'
    assert (first["content"], second["content"], options) == ("A", "B", {})
    assert prompt.endswith(f"{ASSISTANT}<think>")


@pytest.mark.parametrize("messages", [[HI], [HI, ANSWER]])
@pytest.mark.parametrize("add", [True, False])
def test_the_generation_prompt_is_the_requests_choice(load, messages, add):
    chat = load(code=ECHO, trust_remote_code=True)
    prompt = chat.render(Conversation(messages=messages, add_generation_prompt=add))
    assert prompt.endswith("calls>" + f"{ASSISTANT}</think>" * add)


@pytest.mark.parametrize(
    ("model_type", "effort", "passed"),
    [(V4, "medium", None), (V4, "high", "high"), (V4, "xhigh", "max"), (V32, "max", None)],
)
def test_an_encoder_gets_only_efforts_that_it_knows(load, model_type, effort, passed):
    chat = load(model_type, ECHO, trust_remote_code=True)
    kwargs = THINKING | {"reasoning_effort": effort}
    _, options = given(chat.render(Conversation(messages=[HI], template_kwargs=kwargs)))
    assert options.get("reasoning_effort") == passed


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "has no encoding/encoding_dsv4.py"),
        ("import absent_module", "Can't load.*absent_module"),
        ("", "Can't load encode_messages"),
        ("def encode_messages(*a, **k): assert False, 'no'", "failed on these messages.*no"),
        ("def encode_messages(*a, **k): return [1]", "returned list"),
        ("def encode_messages(m, **k): assert 'tools' not in m[0]; return ''", "AssertionError"),
    ],
)
def test_a_missing_or_failing_encoder_is_named(load, code, message):
    chat = load(code=code, trust_remote_code=True)
    with pytest.raises(ChituError, match=message):
        chat.render(LOOP)


def test_the_checkpoints_code_runs_only_if_allowed_and_needed(load, tmp_path):
    code, hi = f"open({str(tmp_path / 'ran')!r}, 'w').close()", Conversation(messages=[HI])
    assert load(code=code).render(hi).startswith(BEGIN)
    assert load(trust_remote_code=True, chat_template="chatml").render(hi).startswith("<|im_")
    (tmp_path / "chat_template.jinja").write_text("its own")
    assert load(trust_remote_code=True).render(hi) == "its own"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("trusted", [True, False])
def test_the_encoder_is_downloaded(load, tmp_path, monkeypatch, trusted):
    load(code=ECHO)
    fetched = []

    def download(repo, allow_patterns, ignore_patterns, **_):
        fetched.extend(
            huggingface_hub.utils.filter_repo_objects(
                [ENCODER_SPECS[V4].encoder],
                allow_patterns=allow_patterns,
                ignore_patterns=ignore_patterns,
            )
        )
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", Mock(side_effect=OSError))
    load_encoder(ModelConfig(source="someone/model", trust_remote_code=trusted))
    assert set(fetched) == {ENCODER_SPECS[V4].encoder}


def test_other_models_get_no_encoder(load):
    with pytest.raises(ChituError, match="no chat template"):
        load("llama", None, trust_remote_code=True).render(LOOP)
