"""A miniature of the largest model behind the real server, and where the engine imports from."""

import json
import subprocess
import sys

import pytest

from support.server import Server


@pytest.mark.slow
def test_a_miniature_serves_with_drafts_and_grammars_and_no_download(tmp_path):
    settings = ["models=DeepSeek-R1", "models.ckpt_dir=null", "debug.miniature=true"]
    nowhere = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    with Server("unused", *settings, "infer.mtp_size=3", env=nowhere) as server:
        reply = server.ready().chat("Hi", max_tokens=9, ignore_eos=True)
        assert (reply.model, reply.usage.completion_tokens) == ("DeepSeek-R1", 9)
        assert server.metric("mtp_proposed_tokens_total") > 0
        assert server.metric("mtp_accepted_tokens_total") < 9

        schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
        outputs = {"json": schema | {"additionalProperties": False}}
        reply = server.chat("Hi", max_tokens=40, structured_outputs=outputs)
        assert json.loads(reply.choices[0].message.content) in ({"ok": True}, {"ok": False})


@pytest.mark.slow
def test_the_engine_imports_nothing_from_the_working_folder(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported from the working folder')")
    program = "from chitu import LLM; print(len(LLM('Qwen3-8B', miniature=True).generate('Hi')))"
    assert subprocess.check_output([sys.executable, "-P", "-c", program], cwd=tmp_path) == b"1\n"
