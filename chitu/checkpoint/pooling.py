"""What a model that embeds or scores does with its tokens' hidden states, read without torch.

A sentence-transformers folder lists that in modules.json. Any other checkpoint gets what
sentence-transformers would give it.
"""

import glob
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from chitu.checkpoint import architecture_at_hand, open_checkpoint
from chitu.checkpoint.base import Checkpoint
from chitu.checkpoint.hf import MODULES, read_json
from chitu.config.schema import Config
from chitu.config.sources import read_text
from chitu.errors import ChituError

T = TypeVar("T")
Json = dict[str, Any]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "mpnet", "modernbert", "nomic_bert")
ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")  # classes of torch.nn

_MODE_FLAGS: dict[str, Mode] = {  # older files have these. Modes are concatenated in this order
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_QWEN3_RERANKER = "Judge whether the Document meets the requirements"  # is in its template
_NO_LIMIT = 10**9  # a tokenizer without one states 1e30


@dataclass(frozen=True)
class Dense:
    path: str  # of its folder
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"  # once read, one of ACTIVATIONS
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    task: Literal["embed", "score"]
    max_seq_length: int | None = None  # the folder's, or else its tokenizer's
    do_lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    include_prompt: bool = True
    yes_no: bool = False  # a causal reranker: its score is the probability of "yes" against "no"
    answers: tuple[int, int] | None = None  # those two tokens, if the folder names them
    modes: tuple[Mode, ...] = ()  # none: the model's own head gives the score
    stages: tuple[Dense | Normalize, ...] = ()  # after pooling
    activation: str = "Identity"  # of a score

    @property
    def normalizes(self) -> bool:
        return bool(self.stages) and isinstance(self.stages[-1], Normalize)

    @property
    def classifies(self) -> bool:
        """Whether it uses the head of a ...ForSequenceClassification checkpoint."""
        return not (self.modes or self.yes_no)


@dataclass(frozen=True)
class _Module:
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]  # packages have moved, and class names have not


@dataclass(frozen=True)
class _Answers:
    true_token_id: int
    false_token_id: int


def read_pipeline(config: Config) -> Pipeline | None:
    """None for a model that generates. No weights are downloaded for it."""
    return pipeline_of(config, architecture_at_hand(config))


def pipeline_of(config: Config, architecture: Json, *, imagined: bool = False) -> Pipeline | None:
    """For a model that is only `imagined`, a preset has to do, so that nothing is fetched."""
    models = config.models
    if models.task == "generate":
        if _is_two_way(config, architecture):
            raise ChituError(
                f"{models.name} can't generate, as it is an encoder: unset models.task"
            )
        return None
    implied = _implied(config, architecture)
    random = config.debug.miniature or config.debug.skip_model_load
    is_preset = bool(models.architecture) and not models.ckpt_dir
    if is_preset and (imagined or random or not implied):
        return implied
    if "gguf" in architecture or not models.location or Path(models.location).suffix == ".json":
        return implied
    checkpoint = open_checkpoint(models.location)
    folder = checkpoint.hf_folder()
    pipeline = _listed(checkpoint, architecture) if (folder / MODULES).is_file() else implied
    if not pipeline:
        return None
    if models.task not in ("auto", pipeline.task):
        raise ChituError(f"models.task={models.task}, but {checkpoint} is made to {pipeline.task}")
    if architecture.get("is_causal") is False and not _is_two_way(config, architecture):
        raise ChituError("config.json is not supported: is_causal must be true in this family")
    if pipeline.classifies:
        _check_classifier(models.name, architecture)
    return _with_text_settings(pipeline, checkpoint)


def answer_tokens(config: Config, pipeline: Pipeline) -> tuple[int, int]:
    """A causal reranker's "yes" and "no"."""
    if pipeline.answers:
        return pipeline.answers
    location = config.models.tokenizer_path or config.models.location
    yes, no = map(open_checkpoint(location).tokenizer().token_to_id, ("yes", "no"))
    if yes is None or no is None:
        raise ChituError(f'{location} can\'t score: its tokenizer lacks the token "yes" or "no"')
    return yes, no


def stage_checkpoint(checkpoint: Checkpoint, stage: Dense) -> Checkpoint:
    """The stage's own weights, which this downloads if need be."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if files := checkpoint.extra_files(f"{glob.escape(stage.path)}/{name}"):
            return open_checkpoint(str(files[0].parent))
    raise ChituError(f"{checkpoint} lacks the weights of its stage {stage.path}")


def _is_two_way(config: Config, architecture: Json) -> bool:
    model_type = config.models.type or architecture.get("model_type")
    is_gemma = model_type == "gemma3_text" and architecture.get("use_bidirectional_attention")
    return model_type in ENCODER_TYPES or bool(is_gemma)


def _has_class(architecture: Json, ending: str) -> bool:
    return any(str(name).endswith(ending) for name in architecture.get("architectures") or ())


def _implied(config: Config, architecture: Json) -> Pipeline | None:
    """What config.json and models.task say by themselves."""
    task, two_way = config.models.task, _is_two_way(config, architecture)
    classifier = _has_class(architecture, "ForSequenceClassification")
    if task != "embed" and (classifier or (task == "score" and two_way)):
        return Pipeline(task="score", activation=_score_activation(architecture, {}))
    if task == "score":
        return Pipeline(task="score", yes_no=True, activation="Sigmoid")
    causal = _has_class(architecture, "ForCausalLM") or "gguf" in architecture
    if task == "embed" or (two_way and not causal):
        return Pipeline(task="embed", modes=("lasttoken" if causal and not two_way else "mean",))
    return None


def _check_classifier(name: str, architecture: Json) -> None:
    if not _has_class(architecture, "ForSequenceClassification"):
        raise ChituError(f"{name} can't score: it is no ...ForSequenceClassification checkpoint")
    labels = len(architecture.get("id2label") or ()) or architecture.get("num_labels", 2)
    if labels != 1:
        raise ChituError(
            f"{name} is a classifier with {labels} labels, and a reranker must have one. "
            "With models.task=embed it gives embeddings"
        )


def _listed(checkpoint: Checkpoint, architecture: Json) -> Pipeline:
    """The stages of modules.json."""
    file = checkpoint.hf_folder() / MODULES
    try:
        modules = _typed(json.loads(read_text(file)), list[_Module], file)
    except ValueError as error:
        raise ChituError(f"{file} is not valid JSON: {error}") from None
    modules = [module for module in modules if module.kind != "Dropout"]  # only for training
    kinds = [module.kind for module in modules]
    for module in modules:
        if module.kind not in ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore"):
            raise ChituError(f"{file} has the stage {module.type}, which chitu does not implement")
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise ChituError(f"{file} has a stage outside its folder: {module.path}")
    if kinds[:1] != ["Transformer"] or Path(modules[0].path).parts:
        raise ChituError(f"{file} must begin with a Transformer that is in the folder itself")
    activation = _score_activation(architecture, own := _own_settings(checkpoint))
    if len(kinds) == 1:
        return Pipeline(task="score", activation=activation)
    if kinds[1:] == ["LogitScore"]:
        if _QWEN3_RERANKER not in (checkpoint.chat_template() or ""):
            raise ChituError(
                f"{checkpoint} is a causal reranker whose chat template is not Qwen3-Reranker's, "
                "and chitu writes no other prompt"
            )
        ids = _typed(_stage_config(checkpoint, modules[1]), _Answers, modules[1].path)
        answers = (ids.true_token_id, ids.false_token_id)
        return Pipeline(task="score", yes_no=True, answers=answers, activation="Sigmoid")
    if kinds[1] != "Pooling" or not {"Dense", "Normalize"}.issuperset(kinds[2:]):
        raise ChituError(
            f"{file} has the stages {', '.join(kinds)}, but a Transformer must be followed by "
            "Pooling, and then by any of Dense and Normalize"
        )
    pooling, scores = _stage_config(checkpoint, modules[1]), own.get("model_type") == "CrossEncoder"
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    return Pipeline(
        task="score" if scores else "embed",
        include_prompt=bool(pooling.get("include_prompt", True)),
        modes=_typed(modes, tuple[Mode, ...], f"the pooling mode of {modules[1].path}"),
        stages=tuple(
            _dense(checkpoint, module) if module.kind == "Dense" else Normalize()
            for module in modules[2:]
        ),
        activation=activation if scores else "Identity",
    )


def _dense(checkpoint: Checkpoint, module: _Module) -> Dense:
    dense = _typed(_stage_config(checkpoint, module) | {"path": module.path}, Dense, module.path)
    return replace(dense, activation_function=_activation(dense.activation_function))


def _with_text_settings(pipeline: Pipeline, checkpoint: Checkpoint) -> Pipeline:
    own, files = _own_settings(checkpoint), checkpoint.extra_files("sentence_*_config.json")
    text = read_json(files[0]) if files else {}
    if "message" in (text.get("modality_config") or ()) and not pipeline.yes_no:
        raise ChituError(
            f"{checkpoint} puts each text through its chat template (modality_config in "
            f"{files[0].name}), which chitu does not implement"
        )
    longest = text.get("max_seq_length") or checkpoint.tokenizer_config().get("model_max_length")
    limit = _typed(longest or _NO_LIMIT, float, f"the longest text of {checkpoint}")
    prompts = _typed(own.get("prompts") or {}, dict[str, str | None], f"{checkpoint}'s prompts")
    if (default := own.get("default_prompt_name")) and default not in prompts:
        raise ChituError(f"{checkpoint}'s default_prompt_name, {default}, is none of its prompts")
    return replace(
        pipeline,
        max_seq_length=int(limit) if 0 < limit < _NO_LIMIT else None,
        do_lower_case=bool(text.get("do_lower_case")),
        prompts={name: prompt or "" for name, prompt in prompts.items()},
        default_prompt_name=default or None,
    )


def _own_settings(checkpoint: Checkpoint) -> Json:
    files = checkpoint.extra_files("config_sentence_transformers.json")
    return read_json(files[0]) if files else {}


def _stage_config(checkpoint: Checkpoint, module: _Module) -> Json:
    if not (files := checkpoint.extra_files(f"{glob.escape(module.path)}/config.json")):
        raise ChituError(f"{checkpoint} lacks {module.path}/config.json, of a stage in {MODULES}")
    return read_json(files[0])


def _score_activation(architecture: Json, own: Json) -> str:
    return _activation(
        own.get("activation_fn")
        or (architecture.get("sentence_transformers") or {}).get("activation_fn")
        or architecture.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )


def _activation(path: str) -> str:
    package, _, name = str(path).rpartition(".")
    if not package.startswith("torch.") or name not in ACTIVATIONS:
        raise ChituError(f"the activation {path} is not one of torch's {', '.join(ACTIVATIONS)}")
    return name


def _typed(value: Any, kind: type[T], source: object) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ChituError(f"{source} is not supported: {error}") from None
