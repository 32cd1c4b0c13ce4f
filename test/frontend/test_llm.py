import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from chitu import LLM, RequestOutput, SamplingParams, StructuredOutputsParams, TokensPrompt
from chitu.errors import ChituError
from chitu.frontend.errors import RequestError
from support.checkpoints import save_checkpoint
from support.server import PATIENCE, wait_until
from support.weather import SCHEMA, TOOL, fits

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(model=checkpoint, max_num_seqs=np.int64(4), dtype="auto", quantization=None) as llm:
        yield llm


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def test_every_form_of_a_prompt_means_the_same(llm):
    [result] = llm.generate("Hello", GREEDY)
    ids, [output] = result.prompt_token_ids, result.outputs
    assert (result.prompt, len(output.token_ids), output.finish_reason) == ("Hello", 8, "length")
    assert (result.prompt_logprobs, output.logprobs) == (None, None)

    forms = [ids, np.array(ids), {"prompt_token_ids": ids}, {"prompt": "Hello"}]
    for form in forms:
        assert tokens(llm.generate(form, GREEDY)) == [output.token_ids]
    assert tokens(llm.generate(forms, GREEDY)) == [output.token_ids] * 4
    assert llm.generate([], GREEDY) == []


def test_each_prompt_may_have_its_own_params(llm):
    params = [SamplingParams(n=n, max_tokens=n, ignore_eos=True) for n in range(1, 7)]
    results = llm.generate(list("abcdef"), params)
    assert [result.prompt for result in results] == list("abcdef")
    for n, result in enumerate(results, 1):
        assert [(o.index, len(o.token_ids)) for o in result.outputs] == [(i, n) for i in range(n)]


def test_scoring_a_sequence_gives_the_logprobs_of_generating_it(llm):
    [made] = llm.generate([5, 6], SamplingParams(temperature=0, max_tokens=4, logprobs=2))
    [output] = made.outputs
    chosen = [each[token] for token, each in zip(output.token_ids, output.logprobs, strict=True)]
    assert [(len(each), best.rank) for each, best in zip(output.logprobs, chosen, strict=True)] == [
        (2, 1)
    ] * len(chosen)
    assert output.cumulative_logprob == pytest.approx(sum(best.logprob for best in chosen))

    sequence = [5, 6, *output.token_ids]
    [scored] = llm.generate(sequence, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert scored.prompt_logprobs[0] is None
    values = [scored.prompt_logprobs[at][sequence[at]].logprob for at in range(2, len(sequence))]
    assert values == pytest.approx([best.logprob for best in chosen], abs=0.05)


def test_chat_takes_one_conversation_or_many_and_streams(llm):
    [one] = llm.chat(HI, GREEDY)
    assert "Hi" in one.prompt
    assert tokens(llm.chat([HI, HI], GREEDY)) == tokens([one, one])
    assert "".join(llm.stream_chat(HI, GREEDY)) == one.outputs[0].text


def test_structured_outputs_and_tool_calls(llm):
    params = SamplingParams(max_tokens=300, structured_outputs=StructuredOutputsParams(json=SCHEMA))
    assert fits(llm.generate("Hi", params)[0].outputs[0].text)

    fields = {
        "tools": [{"function": TOOL}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    [output] = llm.chat(HI, SamplingParams(max_tokens=300), **fields)[0].outputs
    [call] = output.tool_calls
    assert (output.finish_reason, call.name) == ("tool_calls", TOOL["name"]) and fits(
        call.arguments
    )


def test_closing_a_stream_frees_the_engine(llm):
    engine = llm._client.engine
    before = engine.load.generated_tokens
    stream = llm.stream_chat(HI, SamplingParams(max_tokens=8000, ignore_eos=True))
    next(stream)
    stream.close()
    wait_until(lambda: engine.load.running == 0)
    assert engine.load.generated_tokens - before < 8000


def test_works_inside_a_running_loop_and_from_threads(llm):
    async def cell():
        return llm.generate("Hello", GREEDY)

    expected = tokens(asyncio.run(cell()))
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda _: tokens(llm.generate("Hello", GREEDY)), range(4)))
            == [expected] * 4
        )


def test_a_bad_call_raises_and_leaves_the_model_working(llm):
    with pytest.raises(ValueError, match="prompt"):
        llm.generate([[1], [256]], GREEDY)
    with pytest.raises(ValueError, match="2 prompts but 1 params"):
        llm.generate(["a", "b"], [GREEDY])
    with pytest.raises(ValueError, match="prompt_token_ids"):
        llm.generate({"prompt": "a", "multi_modal_data": {}})
    with pytest.raises(ValueError, match="role"):
        llm.chat([{"role": "narrator", "content": "Hi"}])
    assert len(tokens(llm.generate("a", GREEDY))[0]) == 8


def test_numpy_values_mean_what_pythons_do(llm):
    fields = {"max_tokens": 8, "seed": 3, "top_k": 9, "temperature": 0.5, "ignore_eos": True}
    expected = tokens(llm.generate([[5, 6]], SamplingParams(logit_bias={7: 2.0}, **fields)))
    params = SamplingParams(
        logit_bias={np.int32(7): np.float32(2)},
        stop_token_ids=np.array([], dtype=int),
        **{name: np.array(value)[()] for name, value in fields.items()},
    )
    for ids in (np.array([[5, 6]]), [np.int64(5), np.float64(6)], [range(5, 7)]):
        assert tokens(llm.generate(prompts=ids, sampling_params=np.array([params]))) == expected
    assert tokens(llm.generate(np.array(["a"]), GREEDY)) == tokens(llm.generate("a", GREEDY))
    assert tokens(llm.chat(np.array(HI), GREEDY)) == tokens(llm.chat(HI, GREEDY))


def test_each_prompts_params_are_checked(llm):
    with pytest.raises(RequestError, match="top_p"):
        llm.generate(["a", "b"], [GREEDY, SamplingParams(top_p=7)])
    with pytest.raises(RequestError, match="cache_salt"):
        llm.generate(TokensPrompt(prompt_token_ids=[9], cache_salt="s" * 1025))


def test_a_prompt_may_carry_its_salt(llm):
    def cached(salt):
        prompt = TokensPrompt(prompt_token_ids=[9] * 40, cache_salt=salt)
        [result] = llm.generate(prompt, GREEDY, lora_request=None)
        assert isinstance(result, RequestOutput) and result.finished
        return result.num_cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_the_default_params_can_be_changed(llm):
    params = llm.get_default_sampling_params()
    params.max_tokens, params.ignore_eos = 3, True
    assert len(tokens(llm.generate("a", params))[0]) == 3


def test_the_tokenizer_makes_the_prompt_that_chat_does(llm):
    tokenizer, [result] = llm.get_tokenizer(), llm.chat(messages=HI, sampling_params=GREEDY)
    text = tokenizer.apply_chat_template(HI, tokenize=False, add_generation_prompt=True)
    assert text == result.prompt
    assert tokenizer.encode(text, add_special_tokens=False) == result.prompt_token_ids


def test_without_transformers_the_tokenizer_says_what_to_install(llm, monkeypatch):
    monkeypatch.setattr(llm, "_hf_tokenizer", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ChituError, match="pip install transformers"):
        llm.get_tokenizer()


def test_a_progress_bar_counts_prompts_on_standard_error(llm, capsys):
    llm.generate(["a", "b", "c"], SamplingParams(n=2, max_tokens=2), use_tqdm=True)
    llm.chat([HI, HI], GREEDY, use_tqdm=True)
    shown = capsys.readouterr()
    assert "3/3" in shown.err and "2/2" in shown.err and not shown.out
    llm.generate("a", GREEDY, use_tqdm=False)
    llm.generate("a", GREEDY)
    assert "Prompts" not in capsys.readouterr().err


def test_an_error_names_the_prompt_among_several(llm):
    for bad in ([256], [1.5], {"text": "a"}, None):
        with pytest.raises(ValueError, match="prompt at index 2"):
            llm.generate(["a", "b", bad], GREEDY)
    with pytest.raises(ValueError, match=r"^This model's maximum context .*prompt at index 1"):
        llm.generate([[1], [1] * 9000], GREEDY)
    with pytest.raises(ValueError, match="prompt at index 1"):
        llm.chat([HI, [{"role": "narrator"}]])
    with pytest.raises(ValueError) as alone:
        llm.generate([256], GREEDY)
    assert "index" not in str(alone.value)


def test_an_argument_that_cannot_be_honoured_is_refused(llm):
    with pytest.raises(ValueError, match="an adapter's name"):
        llm.generate("a", lora_request=object())
    with pytest.raises(TypeError, match="use_tqmd"):
        llm.chat(HI, use_tqmd=False)


@pytest.mark.slow
def test_a_dead_engine_raises_and_a_closed_llm_says_so(checkpoint):
    others = set(psutil.Process().children())
    with LLM(checkpoint) as llm:
        [engine] = set(psutil.Process().children()) - others
        stream = llm.stream_chat(HI, SamplingParams(max_tokens=8000, ignore_eos=True))
        next(stream)
        engine.send_signal(signal.SIGKILL)
        with pytest.raises(ChituError, match="killed by signal 9"):
            list(stream)
        with pytest.raises(ChituError, match="killed by signal 9"):
            llm.generate("a")
    llm.close()
    with pytest.raises(ChituError, match="closed"):
        llm.generate("a")


def test_the_engine_starts_with_a_heap_that_stays_compact(llm):
    [engine] = [each for each in psutil.Process().children() if "chitu.engine" in each.cmdline()]
    assert "glibc.malloc.tcache_count=0" in engine.environ()["GLIBC_TUNABLES"]


def test_a_model_that_can_not_start_raises_and_leaves_no_child(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "abacus"}')
    others = set(psutil.Process().children())
    with pytest.raises(ChituError, match="abacus"):
        LLM(tmp_path)
    assert set(psutil.Process().children()) <= others


@pytest.mark.slow
def test_a_script_needs_no_main_guard_no_close_and_no_torch(checkpoint):
    script = f"""
import sys, psutil
from chitu import LLM
llm = LLM({str(checkpoint)!r})
assert llm.generate("a")[0].outputs[0].token_ids and "torch" not in sys.modules
print(psutil.Process().children()[0].pid)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert not psutil.pid_exists(int(done.stdout))
