"""The LoRA adapters that a config names, and the room that an engine must keep for them."""

from dataclasses import dataclass, field, replace

from chitu.config.schema import OPEN_LORA_RANK, OPEN_LORA_SLOTS, Config
from chitu.config.sources import is_hub_id, is_there
from chitu.errors import ChituError
from chitu.protocol.messages import Adapter
from chitu.utils.paths import expand_home

_MAX_AUTO_SLOTS = 8


@dataclass(frozen=True)
class ModelSpec:
    """A model to serve. Its config is what its engine gets."""

    config: Config
    adapters: dict[str, Adapter] = field(default_factory=dict)
    default: str | None = None  # the adapter for a request that names nothing

    @property
    def name(self) -> str:
        return self.config.served_name


def with_adapters(config: Config) -> ModelSpec:
    """Reads and checks the adapters' files, and replaces `auto` in the settings for them."""
    locations, default = dict(config.serve.lora_modules), None
    own = config.models.location
    # With a model's files beside the adapter's, it is in doubt which weights are meant.
    if is_there(f"{own}/adapter_config.json") and not is_there(f"{own}/config.json"):
        default = config.served_name
        if default in locations:
            raise ChituError(f"{default} names both the model and one of serve.lora_modules")
        locations = {default: config.models.location} | locations
    infer, folder = config.infer, config.serve.lora_dir
    if not (locations or folder or infer.lora_slots):
        return ModelSpec(config)
    from chitu.checkpoint.adapter import open_adapter  # most starts need not wait for the import

    if infer.max_loras == 0:
        raise ChituError("infer.max_loras=0 leaves no room for an adapter")
    if folder and not expand_home(folder).is_dir():
        raise ChituError(f"serve.lora_dir must be a folder, and {folder} is not")
    files = {name: open_adapter(location) for name, location in locations.items()}
    if infer.max_loras == "auto":
        slots = max(min(len(files), _MAX_AUTO_SLOTS), OPEN_LORA_SLOTS if folder else 0)
        infer = replace(infer, max_loras=slots)
    if infer.max_lora_rank == "auto":
        ranks = [each.rank for each in files.values()]
        infer = replace(
            infer, max_lora_rank=max([*ranks, OPEN_LORA_RANK if folder or not files else 0])
        )
    config = replace(config, infer=infer)
    if default:
        config = _on_base_model(config, files[default].base_model)
    for name, each in files.items():
        if each.rank > infer.lora_rank:
            raise ChituError(
                f"the adapter {name} has rank {each.rank}, "
                f"and infer.max_lora_rank is {infer.lora_rank}"
            )
    return ModelSpec(config, {name: each.adapter for name, each in files.items()}, default)


def _on_base_model(config: Config, base: str | None) -> Config:
    """For a config whose model is an adapter's folder. A tokenizer there is the fine-tune's own."""
    models = config.models
    if not base or not (is_there(base) or is_hub_id(base)):
        raise ChituError(
            f"{models.location} is an adapter, and its base_model_name_or_path, {base!r}, is "
            "no folder or Hub id. Serve its base model, with serve.lora_modules={NAME:PATH}"
        )
    has_tokenizer = (expand_home(models.location) / "tokenizer.json").is_file()
    tokenizer = models.tokenizer_path or (models.location if has_tokenizer else None)
    return replace(
        config,
        models=replace(models, name=base, ckpt_dir=base, tokenizer_path=tokenizer),
        serve=replace(config.serve, served_model_name=None),
    )
