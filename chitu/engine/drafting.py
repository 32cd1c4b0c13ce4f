"""Chooses the drafter before anything is loaded, and builds it afterwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from chitu.checkpoint import architecture_at_hand, open_checkpoint
from chitu.config.layout import Layout
from chitu.config.schema import Config, DebugConfig, InferConfig, ModelConfig
from chitu.config.sources import named_model
from chitu.distributed.group import Ranks
from chitu.engine.memory import copied_matrices, draft_cache_layout, estimate
from chitu.engine.model import UnloadedModel
from chitu.errors import ChituError
from chitu.models.builder import BuildContext
from chitu.models.registry import build_model
from chitu.ops.cpu.drafting import COPY_ENCODING
from chitu.ops.select import has_native_kernels
from chitu.runner.drafters.models import SelfDrafter, SmallModelDrafter, TargetVocabulary
from chitu.runner.drafters.ngram import NgramDrafter
from chitu.runner.kv_cache import KVCache
from chitu.runner.state import Drafter
from chitu.weights.formats import QuantConfig

_KEPT_CONTEXT = 32768  # tokens. Under `auto`, no drafter takes memory that such a request needs
_AMPLE = 0.5  # of the usable memory, at most, holds the weights and their copy
_MIN_COPIED_BYTES = 256 << 20  # a step of a smaller model is not bound by reading its weights
_MAX_COPY_SHARE = 0.6  # of the weights' size
_NO_MTP = "this model has no MTP layer"

# These open the target's pipeline stages that are at hand, and a draft model.
OpenStages = Callable[[Config], Sequence[UnloadedModel]]
OpenDraft = Callable[[Config], UnloadedModel]


@dataclass(frozen=True)
class DrafterChoice:
    config: Config  # with infer.drafter decided, or with infer.mtp_size=1
    stages: Sequence[UnloadedModel]
    passed_over: list[str]  # why the better ones were

    @property
    def name(self) -> str | None:
        return self.config.infer.drafter if self.config.infer.max_drafts else None

    def __str__(self) -> str:
        described = {
            "mtp": "mtp, the model's own layer",
            "model": f"model, {self.config.infer.draft_model or self.config.models.draft}",
            "self": "self, a 4-bit copy that is made once the server is ready",
        }
        name = self.name or "none"
        return "; ".join([described.get(name, name), *self.passed_over])


def choose_drafter(
    config: Config,
    memory: int,
    open_stages: OpenStages,
    open_draft: OpenDraft,
    all_gather: Callable[[str | None], Sequence[str | None]] = lambda own: [own],
) -> DrafterChoice:
    """A named drafter is taken or refused. `auto` takes the first that suits on every rank."""
    opened: dict[bool, Sequence[UnloadedModel]] = {}  # by whether they have an MTP layer

    def open_with(choice: Config) -> Sequence[UnloadedModel]:
        infer = choice.infer
        if infer.uses_mtp not in opened:
            stages = open_stages(choice)
            opened[bool(stages[0].model.lookahead)] = stages
        stages = opened.get(infer.uses_mtp) or opened[False]
        if infer.max_drafts and infer.drafter in ("model", "self"):
            _check_can_run(infer, stages[0])
        if not (infer.max_drafts and infer.drafter == "model"):
            return stages
        draft = open_draft(_draft_config(choice))
        if draft.model.snapshots:
            raise ChituError("a draft model can't have recurrent state")
        return [replace(stage, draft=draft) if stage.model.head else stage for stage in stages]

    *better, last = candidates(config)
    passed_over: list[str] = []
    for choice in better:
        try:
            if choice.infer.drafter == "model":
                _check_own_checkpoint(config.models)
            stages = open_with(choice)
            problem = next(filter(None, (_drawback(choice, s, memory) for s in stages)), None)
        except ChituError as error:  # one of the model itself comes again with the last choice
            problem = str(error)
        if not (problem := next(filter(None, all_gather(problem)), None)):
            return DrafterChoice(choice, stages, passed_over)
        passed_over.append(f"not {choice.infer.drafter}: {problem}")
    stages = open_with(last)
    if last.infer.uses_mtp and not stages[0].model.lookahead:
        return DrafterChoice(_with(last, mtp_size=1), stages, [_NO_MTP])
    return DrafterChoice(last, stages, passed_over)


def candidates(config: Config) -> Iterator[Config]:
    """Best first. The last needs nothing, unless the settings name it."""
    infer = config.infer
    if infer.drafter != "auto" or not infer.max_drafts:
        yield config
        return
    # A prefill and a decode worker must agree on MTP, and the first would never use a draft model.
    split = config.dp_config.disaggregates
    if infer.uses_mtp or not split:
        yield _with(config, drafter="mtp")
    on_cpu = infer.device == "cpu" and not infer.has_gpu_ops
    if on_cpu and not split:
        if config.models.draft:
            yield _with(config, drafter="model")
        yield _with(config, drafter="self")
    wanted = on_cpu or infer.mtp_size != "auto"  # with ngram, a GPU waits for the host at each step
    yield _with(config, drafter="ngram") if wanted else _with(config, mtp_size=1)


def _with(config: Config, **infer: object) -> Config:
    return replace(config, infer=replace(config.infer, **infer))  # type: ignore[arg-type]


def _check_own_checkpoint(models: ModelConfig) -> None:
    """The draft model of a preset may not agree with another checkpoint."""
    if models.source and models.location != models.source:
        raise ChituError(
            f"models.ckpt_dir replaces the checkpoint that {models.draft} drafts for, "
            "so that takes infer.drafter=model"
        )


def _check_can_run(infer: InferConfig, stage: UnloadedModel) -> None:
    """For the drafters whose rounds run in the native kernels."""
    setting = f"infer.drafter={infer.drafter}"
    if infer.has_gpu_ops or not has_native_kernels(infer.attn_type):
        raise ChituError(f"{setting} needs the native CPU kernels")
    if not infer.use_cuda_graph:
        raise ChituError(f"{setting} replays its passes, so it needs infer.use_cuda_graph")
    if infer.drafter == "self" and Layout.of(infer).world > 1:
        raise ChituError(f"{setting} runs on a single rank")
    if infer.drafter == "self" and stage.model.snapshots:
        raise ChituError(f"{setting} would overwrite this model's recurrent state")
    if infer.drafter == "self" and not copied_matrices(stage):
        raise ChituError(f"{setting} needs weights of more than 4.5 bits")


def _drawback(config: Config, stage: UnloadedModel, memory: int) -> str | None:
    """Why `auto` should not take a drafter that could run."""
    infer = config.infer
    if infer.uses_mtp and not stage.model.lookahead:
        return _NO_MTP
    if infer.drafter == "self":
        size, copied = stage.weights.size, copied_matrices(stage)
        originals = sum(stage.weights.matrices[matrix].size for matrix in copied)
        copy = sum(COPY_ENCODING.size(*matrix.shape) for matrix in copied)
        if stage.model.has_experts:
            return "verifying drafts reads more experts, which leaves no gain"
        if originals < _MIN_COPIED_BYTES or size - originals + copy > _MAX_COPY_SHARE * size:
            return "a 4-bit copy would be little quicker"
    plan, wanted = estimate(config, stage, memory), infer.longest(stage.model.context)
    if infer.drafter == "self" and plan.spare < (1 - _AMPLE) * plan.usable:
        return "memory is not ample"
    if infer.max_seq_len == "auto":
        wanted = min(wanted, _KEPT_CONTEXT)
    sized_by_memory = not infer.max_total_tokens and infer.num_blocks < 0
    wanted = wanted if sized_by_memory and infer.cache_type == "paged" else 0
    return "memory is short" if not plan.fits or plan.layout.max_seq_len < wanted else None


def _draft_config(config: Config) -> Config:
    """It is whole on every rank that samples, and in 8 bits unless it is quantised already."""
    name = config.infer.draft_model or config.models.draft
    assert name
    infer = InferConfig(device="cpu", mtp_size=1, load_threads=config.infer.load_threads)
    random = config.debug.skip_model_load or config.debug.miniature
    debug = DebugConfig(skip_model_load=random, miniature=config.debug.miniature)
    draft = Config(models=named_model(name), infer=infer, debug=debug)
    is_quantised = QuantConfig.of(architecture_at_hand(draft)).quant
    return draft if is_quantised else replace(draft, quant="int8")


def check_same_tokens(target: Config, draft: Config) -> None:
    """Added tokens are left out: models of one family name their spare ones differently."""
    if draft.debug.skip_model_load or target.models.tokenizer_mode == "none":
        return
    vocabularies, added = [], set[int]()
    for models in (target.models, draft.models):
        tokenizer = open_checkpoint(models.tokenizer_path or models.location).tokenizer()
        vocabularies.append({id_: text for text, id_ in tokenizer.get_vocab().items()})
        added |= tokenizer.get_added_tokens_decoder().keys()
    own, other = vocabularies
    for id_ in sorted((own.keys() | other.keys()) - added):
        if own.get(id_) != other.get(id_):
            raise ChituError(
                f"the draft model {draft.models.name} has another tokenizer than "
                f"{target.models.name}: its token {id_} is {other.get(id_)!r}, not {own.get(id_)!r}"
            )


def host_drafter(
    config: Config, unloaded: UnloadedModel, kv_cache: KVCache, vocab_size: int
) -> Drafter:
    """For any drafter but MTP. The weights have been loaded, a draft model's too."""
    infer, target = config.infer, unloaded.model
    models: list[Drafter] = []
    common = (
        infer.max_drafts,
        TargetVocabulary(min(vocab_size, target.vocab_size), target.vocab_size),
    )
    if unloaded.draft:
        draft = unloaded.draft.model
        layout = draft_cache_layout(draft)
        cache = KVCache.unshared(draft.ops, draft.states, layout, torch.bfloat16)
        models = [SmallModelDrafter(draft, cache.caches, *common, remembers=infer.prefix_cache)]
    elif infer.drafter == "self":
        twin = build_model(unloaded.architecture, BuildContext(target.ops, config, Ranks()))
        copied = set(copied_matrices(unloaded))
        models = [SelfDrafter(target, twin, copied, kv_cache.caches, *common)]
    return NgramDrafter(infer.max_drafts, models, remembers=infer.prefix_cache)
