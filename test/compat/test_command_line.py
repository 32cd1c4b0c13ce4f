import subprocess
import sys
from pathlib import Path

import pytest

from chitu.compat.command_line import parse_command_line

RECIPES = Path(__file__).parents[1] / "cluster/recipes.yaml"


def parse(*argv):
    return parse_command_line(argv, "chitu serve", "Serves a model.")


def printed(capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        parse(*argv)
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_help_lists_the_presets(capsys):
    assert "SmolLM2-360M-Instruct\n" in printed(capsys, "--help")


def test_the_printed_tree_loads_back_as_a_file(capsys, tmp_path):
    overrides = ["models=Llama-3.1-8B", "models.ckpt_dir=模型 #1", "serve.cors_origins=[1e5]"]
    text = printed(capsys, "--cfg", "job", *overrides)
    assert "\n  max_reqs: auto\n" in text
    (tmp_path / "saved.yaml").write_text(text, encoding="utf-8")
    assert parse("--config-dir", str(tmp_path), "--config-name", "saved") == parse(*overrides)


def test_options_and_overrides_mix_and_nothing_is_written(tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text("serve: {port: 1}")
    monkeypatch.chdir(tmp_path)
    config = parse("infer.seed=2", "--config-dir=.", "infer.max_reqs=3", "-cn", "mine.yaml")
    assert (config.serve.port, config.infer.seed, config.infer.max_reqs) == (1, 2, 3)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.yaml"]


@pytest.mark.parametrize(
    "command",
    [
        ["serve", "--cfg", "job"],
        ["cluster", "--prefill", "1", "--decode", "1", "--cfg", "job"],
        ["recipe", str(RECIPES), "DeepSeek-R1", "--dry-run"],
    ],
    ids=lambda command: command[0],
)
def test_a_printed_config_has_no_key(command):
    words = [sys.executable, "-m", "chitu", *command, "serve.api_keys=[{key:s3cret,priority:7}]"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "<hidden>" in done.stdout and "s3cret" not in done.stdout + done.stderr
