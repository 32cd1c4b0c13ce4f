"""The real Claude Code finishes a turn, with a checkpoint that says what it is told to."""

import pytest

from support.agents import IsolatedServer, installed_or_skip
from support.scripted import call, save_scripted

pytestmark = pytest.mark.slow

QUIET = {"DISABLE_TELEMETRY": 1, "DISABLE_ERROR_REPORTING": 1, "DISABLE_AUTOUPDATER": 1}


def test_a_turn_with_a_call_reuses_its_prompt(tmp_path):
    claude, home = installed_or_skip("@anthropic-ai/claude-code-*/claude"), tmp_path / "home"
    (note := home / "work/note.txt").parent.mkdir(parents=True)
    note.write_text("The plums are ripe.\n")
    folder = save_scripted(tmp_path / "model", call("Read", file_path=str(note)), "All done.")
    with IsolatedServer(folder) as server:
        server.ready()
        command = [claude, "-p", "Read note.txt.", "--output-format", "stream-json", "--verbose"]
        output = server.run(
            command, home, ANTHROPIC_BASE_URL=server.url, ANTHROPIC_API_KEY="none", **QUIET
        )
        assert "The plums are ripe." in output and '"result":"All done."' in output
        assert server.refusals() == []
        (first, _), (_, reused) = server.prompts(2)
        assert reused > 0.9 * first
