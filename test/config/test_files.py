import re

import pytest

from chitu.cluster.recipes import find_entry
from chitu.config.compose import compose_config
from chitu.config.schema import Address, ApiKey
from chitu.errors import ChituError

OPERATORS_FILE = """\
defaults:
  - hydra/callbacks:
    - serve_config_rules
  - models: Qwen3-0.6B
  - serve_config_schema
  - benchmark: default
  - request: default
  - _self_

serve:
  host: 0.0.0.0  # 对外
  api_keys:
    - key: 1e5
      priority: -1
infer:
  max_reqs: 6
  max_seq_len: 10240
  max_total_tokens: ${infer.max_seq_len}
  mla_absorb: "none"
  use_cuda_graph: False
  device_ids: null
dp_config:
  router:
    dp_addresses:
      - &first {host: 0.0.0.0, port: 7001}
      - {<<: *first, port: 7002}
metrics:
  prometheus_listening_port: 9090
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides, name="serve_config"):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / f"{name}.yaml").write_bytes(data)
        return compose_config(overrides, tmp_path, name)

    return load


@pytest.mark.filterwarnings("error")
def test_an_operators_file_loads_with_one_warning(load, caplog):
    config = load(OPERATORS_FILE)
    assert config.models.name == "Qwen3-0.6B"
    assert config.serve.api_keys == (ApiKey(key="1e5", priority=-1),)
    assert (config.infer.max_reqs, config.infer.use_cuda_graph) == (6, False)
    assert config.infer.max_total_tokens == config.infer.max_seq_len == 10240
    assert config.dp_config.router.dp_addresses[1] == Address(host="0.0.0.0", port=7002)
    assert caplog.messages == [
        "without dp_config.enabled or dp_config.router.is_router, these have no effect: "
        "dp_config.router.dp_addresses"
    ]


def test_overrides_win_over_the_file_and_reach_its_references(load):
    config = load(OPERATORS_FILE, "models=Qwen3-8B", "infer.max_reqs=2", "infer.max_seq_len=99")
    assert config.models.name == "Qwen3-8B"
    assert (config.infer.max_reqs, config.infer.max_total_tokens) == (2, 99)


def test_a_file_saved_on_windows_reads_the_same(load):
    saved = f"\n\n{OPERATORS_FILE}\n".replace("\n", "\r\n").encode("utf-8-sig")
    assert load(saved) == load(OPERATORS_FILE)


@pytest.mark.parametrize("heading", ["", "defaults: [serve_config]\n"])
def test_a_file_may_hold_only_what_it_changes(load, heading):
    config = load(f"{heading}infer:\n  seed: 7\n", "models=Qwen3-8B", name="mine")
    assert config == compose_config(["models=Qwen3-8B", "infer.seed=7"])


@pytest.mark.parametrize("text", ["1e5", "007", "1.10", "0x1F", "1_000", "yes", "no", "12:30"])
def test_text_that_yaml_would_retype_stays_text(load, text):
    config = load(f"serve:\n  api_keys: [{{key: {text} }}]\nmodels:\n  name: {text}\n")
    assert config.serve.api_keys[0].key == config.models.name == text


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("prefix_cache: no", False),
        ("use_cuda_graph: On", True),
        ("watchdog_timeout: 1e5", 1e5),
        ("max_reqs: '010'", 10),
        ("prefill_chunk_size: ~", None),
        ("device_ids: ['3']", (3,)),
    ],
)
def test_a_files_values_get_the_type_of_their_setting(load, line, value):
    found = getattr(load(f"infer:\n  {line}\n").infer, line.partition(":")[0])
    assert (found, type(found)) == (value, type(value))


def test_a_folder_may_have_any_name(tmp_path):
    (folder := tmp_path / "it's [a, b] 配置 ${x}" / "models").mkdir(parents=True)
    (folder / "Mine.yaml").write_text("ckpt_dir: /data/m")
    assert compose_config(["models=Mine"], folder.parent).models.location == "/data/m"


def test_a_section_with_every_line_commented_out(load):
    assert load("serve:\n  # port: 1\ninfer:\n", "infer.seed=7") == compose_config(["infer.seed=7"])


def test_a_folder_may_add_presets_and_replace_ours(tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("Mine", "Qwen3-8B"):
        (tmp_path / "models" / f"{name}.yaml").write_text("\ufeffckpt_dir: /data/m\r\n")
        assert compose_config([f"models={name}"], tmp_path).models.location == "/data/m"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("infer: [1\n", "not valid YAML"),
        ("infer:\n  seed: 1\ninfer:\n  max_reqs: 2\n", "line 3: infer is set twice"),
        ("infer:\n  sead: 1\n", "did you mean infer.seed?"),
        ("infer:\n  1: 2\n", "there is no setting infer.1"),
        ("- infer\n", "must hold lines of `key: value`"),
        ("defaults:\n  - models: Qwen3-8\n", "Did you mean Qwen3-8B?"),
        ("defaults:\n  - nothing\n", "Could not load 'nothing'"),
        ("defaults:\n  - serve_config\n", "includes itself"),
        ("defaults: Qwen3-8B\n", "defaults must be a list"),
        ("infer:\n  seed: ${nothing}\n", "'nothing' not found"),
    ],
)
def test_a_broken_file_gets_one_line(load, content, message):
    with pytest.raises(ChituError, match=re.escape(message)) as error:
        load(content)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["prod", "base", "models/Mine", "recipes"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a:\n\tb: 1\n", ", line 2: not valid YAML: it has a tab"),
        (b"a:\r\n  b: 1\r\n  \tc: 2\r\n", ", line 3: not valid YAML: it has a tab"),
        ("a:\n  - b:\xa01\n".encode(), ", line 2: it has a no-break space"),
        (b"```yaml\na: 1\n```\n", ", line 1: not valid YAML: ``` is Markdown's fence"),
        (b"", " is empty;"),
        (b"\xef\xbb\xbf---\r\n", " is empty;"),
        (b"# a: 1\n", " is empty but for comments"),
        ("a: 1\n# é\n".encode("latin-1"), ", line 2: not UTF-8"),
        ("a: 1\n".encode("utf-16"), ", line 1: not UTF-8"),
        ("a: 1\n".encode("utf-16-be"), " has NUL bytes, so it is not UTF-8"),
    ],
)
def test_every_yaml_file_is_told_the_cause(tmp_path, name, content, message):
    (tmp_path / "models").mkdir()
    (tmp_path / "prod.yaml").write_text("defaults: [base, {models: Mine}]")
    (tmp_path / "base.yaml").write_text("infer: {seed: 1}")
    (tmp_path / "models/Mine.yaml").write_text("ckpt_dir: /data/m")
    (tmp_path / f"{name}.yaml").write_bytes(content)
    with pytest.raises(ChituError, match=re.escape(f"{name}.yaml{message}")):
        compose_config([], tmp_path, "prod")
        find_entry(tmp_path / "recipes.yaml", "Mine", agentic=False)


def test_a_preset_is_taken_as_typed_and_may_name_its_package(tmp_path):
    (tmp_path / "models").mkdir()
    preset = "\ufeff# @package _global_\nmodels: {name: 1.10, ckpt_dir: /m}\n"
    (tmp_path / "models/Mine.yaml").write_text(preset, "utf-8")
    config = compose_config(["models=Mine", "infer.max_reqs=3"], tmp_path)
    assert (config.models.name, config.infer.max_reqs) == ("1.10", 3)


def test_a_config_folder_is_never_passed_over_in_silence(tmp_path):
    (tmp_path / "mine.yaml").touch()
    with pytest.raises(ChituError, match=r"--config-name \(found: mine\)"):
        compose_config([], tmp_path)
    with pytest.raises(ChituError, match="must be a folder"):
        compose_config([], tmp_path / "mine.yaml")


@pytest.mark.filterwarnings("ignore:(?s).*package header")
def test_a_preset_in_hydras_older_style(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/mine.yaml").write_text("# @package _group_\nname: mine\nsource: a/b\n")
    (tmp_path / "c.yaml").write_text("defaults:\n  - serve_config\n  - override models: mine\n")
    assert compose_config([], tmp_path, "c").models.name == "mine"


def test_a_files_own_searchpath_is_followed(tmp_path):
    (tmp_path / "other/x").mkdir(parents=True)
    (tmp_path / "other/x/a.yaml").write_text("# @package _global_\ninfer: {max_reqs: 5}\n")
    (tmp_path / "c.yaml").write_text(
        "defaults: [serve_config, optional x: a]\n"
        f"hydra: {{searchpath: ['file://{tmp_path}/other']}}\n"
    )
    assert compose_config([], tmp_path, "c").infer.max_reqs == 5
