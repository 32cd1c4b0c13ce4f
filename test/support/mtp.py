"""MTP layers for the tiny Qwen, GLM and DeepSeek-V4, and what they should draft."""

import re

import torch
from safetensors.torch import load_file

from support.checkpoints import edit_config, edit_tensors, random_model, save_checkpoint

HIDDEN = 128
V4_NAMES = {
    r"^model\.": "",
    r"^embed_tokens": "embed",
    r"^hc_head\.hc_": "hc_head_",
    r"attn\.norm": "attn.kv_norm",
}
BLOCKS = {
    "glm_moe_dsa": {"first_k_dense_replace": 0},
    "qwen3_5_moe_text": {"layer_types": ["full_attention"]},
    "deepseek_v4": {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
}
OTHER_BLOCKS = {  # of families that take their MTP layer from those
    "glm4_moe": BLOCKS["glm_moe_dsa"],
    "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
    "qwen3_next": BLOCKS["qwen3_5_moe_text"],
}


def as_v4_publishes(name):
    for pattern, replacement in V4_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class MTP:
    """Its block is a transformers model of one layer, whose input a hook replaces."""

    def __init__(self, family):
        self.family, self.main = family, random_model(family)
        self.block = random_model(family, num_hidden_layers=1, **(BLOCKS | OTHER_BLOCKS)[family])
        generator = torch.Generator().manual_seed(1)
        self.norms = torch.normal(1, 0.2, (2, HIDDEN), generator=generator)
        self.projection = torch.normal(0, 1 / 16, (HIDDEN, 2 * HIDDEN), generator=generator)

    def save(self, folder):
        """The main model, with this layer under its published names."""
        self.block.save_pretrained(folder / "block")
        block = load_file(folder / "block/model.safetensors")
        own = {k.removeprefix("model.layers.0."): v for k, v in block.items() if ".layers." in k}
        (first, second), norm = self.norms, block["model.norm.weight"]
        if self.family.startswith("glm"):
            prefix = f"model.layers.{self.main.config.num_hidden_layers}."
            more = {
                "enorm": first,
                "hnorm": second,
                "eh_proj": self.projection,
                "shared_head.norm": norm,
            }
        elif self.family == "deepseek_v4":
            prefix, (left, right) = "mtp.0.", self.projection.chunk(2, 1)
            own |= {k: v for k, v in block.items() if "hc_head" in k}
            own = {as_v4_publishes(name): tensor for name, tensor in own.items()}
            more = {"enorm": first, "hnorm": second, "e_proj": left, "h_proj": right, "norm": norm}
        else:
            prefix, own = "mtp.", {f"layers.0.{name}": tensor for name, tensor in own.items()}
            more = {"pre_fc_norm_embedding": first - 1, "pre_fc_norm_hidden": second - 1}
            more |= {"fc": self.projection, "norm": norm}
        own |= {f"{name}.weight": tensor.contiguous().clone() for name, tensor in more.items()}
        save_checkpoint(folder, self.family)
        edit_tensors(folder, lambda main: main | {prefix + k: v for k, v in own.items()})
        counts = {"mtp_num_hidden_layers": 1, "num_nextn_predict_layers": 1}
        edit_config(folder, lambda config: config | counts)
        return folder

    @torch.no_grad()
    def drafts(self, tokens, drafts):
        """The logits of each draft after `tokens`."""
        (state, _), logits = self._run(self.main, tokens[:-1]), []
        for count in range(len(drafts)):
            following = tokens[1:] + drafts[:count]
            embedded = self.main.model.embed_tokens(torch.tensor([following]))
            embedded = embedded[:, :, None].expand_as(state) if state.dim() == 4 else embedded
            eps, halves = (
                self.main.config.rms_norm_eps,
                zip((embedded, state), self.norms, strict=True),
            )
            both = torch.cat([torch.rms_norm(x, [HIDDEN], weight, eps) for x, weight in halves], -1)
            own, hidden = self._run(self.block, following, both @ self.projection.T)
            state = torch.cat([state, own[:, -1:]], 1)
            logits.append(self.main.lm_head(hidden[0, -1]))
        return torch.stack(logits)

    def _run(self, model, tokens, stream=None):
        """What an MTP layer goes on from, and the last hidden state."""
        streams, hooks = [], []
        if stream is not None:
            replace = lambda _, inputs: (stream, *inputs[1:])  # noqa: E731
            hooks.append(model.model.layers[0].register_forward_pre_hook(replace))
        if self.family == "deepseek_v4":
            hooks.append(
                model.model.hc_head.register_forward_pre_hook(lambda _, x: streams.extend(x))
            )
        hidden = model.model(torch.tensor([tokens])).last_hidden_state
        for hook in hooks:
            hook.remove()
        return [*streams, hidden][0], hidden
