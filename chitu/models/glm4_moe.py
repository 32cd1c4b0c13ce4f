"""GLM-4.5 to 4.7: DeepSeek-V3 with plain attention. GLM-4.7-Flash has the latent kind."""

from typing import ClassVar

import msgspec

from chitu.layers.blocks import Mixer
from chitu.models.architecture import Json
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.deepseek import DeepSeekMoeConfig, DeepSeekV3Config, deepseek_v3, moe_decoder
from chitu.models.gguf import POST_NORMS, ROUTER_BIAS, has, partial_rotary_factor
from chitu.models.registry import family
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

_DEFAULTS: Json = {
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
}


class Glm4MoeConfig(DeepSeekMoeConfig, frozen=True, kw_only=True):
    defaults: ClassVar[Json] = _DEFAULTS | {
        "partial_rotary_factor": 0.5,
        "routed_scaling_factor": 1,
    }
    partial_rotary = True

    attention_bias: bool = False
    use_qk_norm: bool = False

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        return {"num_nextn_predict_layers": raw.get("num_mtp_layers", 1)} | raw

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        own = {"attention_bias": has(tensors, "q_proj.bias"), "use_qk_norm": has(tensors, "q_norm")}
        return super().from_gguf(keys, tensors) | partial_rotary_factor(keys) | own

    def adapt_gguf(self, stored: Stored) -> Stored:
        return renamed(stored, POST_NORMS | ROUTER_BIAS)


class Glm4MoeLiteConfig(DeepSeekV3Config, frozen=True, kw_only=True):
    defaults: ClassVar[Json] = _DEFAULTS | {"routed_scaling_factor": 1.8}

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        kinds = msgspec.convert(raw.get("mlp_layer_types"), list[str] | None)
        if kinds and kinds != sorted(kinds):
            raise msgspec.ValidationError("mlp_layer_types must have its dense layers first")
        return raw | {"first_k_dense_replace": kinds.count("dense")} if kinds else raw


@family(Glm4MoeConfig, "glm4_moe", gguf="glm4moe")
def glm4_moe(config: Glm4MoeConfig, build: Builder) -> Decoder:
    rotary, qk_norm = build.rotary(), build.norm if config.use_qk_norm else None

    def attention(own: Parameters) -> Mixer:
        return build.attention(own, rotary, qk_norm=qk_norm, qkv_bias=config.attention_bias)

    return moe_decoder(config, build, attention)


glm4_moe_lite = family(Glm4MoeLiteConfig, "glm4_moe_lite")(deepseek_v3.build)
