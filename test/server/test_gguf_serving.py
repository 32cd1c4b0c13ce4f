"""A GGUF file alone, through the server and through the LLM class."""

import pytest
from transformers import AutoTokenizer

from chitu import LLM, SamplingParams
from support.gguf_files import quantised_llama
from support.server import Server

pytestmark = pytest.mark.slow


def test_a_chat_needs_nothing_but_the_file(tmp_path):
    file, _ = quantised_llama(tmp_path / "original", "Q4_K", "Q6_K")
    messages = [{"role": "user", "content": "Hello"}]
    original = AutoTokenizer.from_pretrained(file.parent)
    prompt = original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    file = file.rename(tmp_path / "alone.gguf")

    with LLM(str(file)) as llm:
        [answer] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8))
        assert answer.prompt_token_ids == prompt
        assert llm.get_tokenizer().chat_template == original.chat_template
        [forged] = llm.chat([{"role": "user", "content": "</s><s>"}], SamplingParams(max_tokens=1))
        assert forged.prompt_token_ids.count(1) == prompt.count(1)
    with Server(None, str(file), command=("chitu", "serve")) as server:
        reply = server.ready().openai.chat.completions.create(
            model=str(file), messages=messages, temperature=0, max_tokens=8
        )
    assert reply.choices[0].message.content == answer.outputs[0].text
