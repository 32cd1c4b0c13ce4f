import pytest

from chitu.config.cli import parse_command_line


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
    overrides = ["models=Llama-3.1-8B", "models.ckpt_dir=模型 #1", "serve.api_keys=[{key:1e5}]"]
    text = printed(capsys, "--cfg", "job", *overrides)
    assert "\n  max_reqs: 32\n" in text
    (tmp_path / "saved.yaml").write_text(text, encoding="utf-8")
    assert parse("--config-dir", str(tmp_path), "--config-name", "saved") == parse(*overrides)


def test_options_and_overrides_mix_and_nothing_is_written(tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text("serve: {port: 1}")
    monkeypatch.chdir(tmp_path)
    config = parse("infer.seed=2", "--config-dir=.", "infer.max_reqs=3", "-cn", "mine.yaml")
    assert (config.serve.port, config.infer.seed, config.infer.max_reqs) == (1, 2, 3)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.yaml"]
