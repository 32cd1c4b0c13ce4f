"""The real Codex CLI, against a checkpoint that says what it is told to."""

import pytest

from support import scripted
from support.agents import IsolatedServer, installed_or_skip

pytestmark = pytest.mark.slow

CONFIG = """\
model = "{model}"
model_provider = "chitu"
check_for_update_on_startup = false

[model_providers.chitu]
name = "chitu"
base_url = "{url}/v1"
wire_api = "responses"

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
exporter = "none"
trace_exporter = "none"
metrics_exporter = "none"
"""
PATCH = "*** Begin Patch\n*** Add File: proof.txt\n+made\n*** End Patch\n"


@pytest.mark.parametrize(
    ("model", "call"),
    [
        ("local", scripted.call("exec_command", cmd="echo made > proof.txt")),
        # Codex offers its custom tool for patches only to a model that it knows.
        ("gpt-5.5", scripted.call("apply_patch", input=PATCH)),
    ],
    ids=["function", "custom"],
)
def test_codex_finishes_a_turn_with_a_tool_call(tmp_path, model, call):
    codex, home = installed_or_skip(".bin/codex"), tmp_path / "home"
    checkpoint = scripted.save_scripted(tmp_path / "model", call, "All done.")
    with IsolatedServer(checkpoint, "infer.max_reqs=2", "infer.max_seq_len=131072") as server:
        server.ready()
        (home / ".codex").mkdir(parents=True)
        (home / ".codex/config.toml").write_text(CONFIG.format(model=model, url=server.url))
        options = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
        assert server.run([codex, "exec", *options, "Make proof.txt."], home) == "All done.\n"
        assert (home / "work/proof.txt").read_text() == "made\n"
        assert not server.refusals()
        (first, _), (_, reused) = server.prompts(2)
        assert reused > 0.9 * first
