"""gpt-oss's layout of MXFP4, against transformers' unpacking."""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from chitu.weights.formats import QuantConfig, open_matrix
from chitu.weights.tensors import StoredTensor, Tensors
from support.matrices import as_source

KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
PUBLISHED = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": KEPT}}
UP = "model.layers.3.mlp.experts.1.up_proj.weight"


def test_blocks_are_what_transformers_makes_of_them_and_noise_imitates_them():
    generator, declared = torch.Generator().manual_seed(0), QuantConfig.of(PUBLISHED)
    blocks = torch.randint(256, (40, 3, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(110, 135, (40, 3), dtype=torch.uint8, generator=generator)
    parts = {UP + "_blocks": blocks, UP + "_scales": scales}
    tensors = Tensors({k: StoredTensor(t.shape, t.dtype, t.__getitem__) for k, t in parts.items()})
    source = open_matrix(tensors, UP, (40, 96), declared)
    tensors.check_all_taken([])
    theirs = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
    assert source.floats(slice(0, 40)).equal(theirs)
    assert source.part(range(3, 30), range(48, 96)).floats(slice(0, 27)).equal(theirs[3:30, 48:])

    floats = as_source(theirs)
    imitated = declared.imitate(UP, floats)
    assert imitated.encoding == source.encoding
    assert imitated.floats(slice(0, 40)).equal(theirs)
    assert declared.imitate("model.layers.3.self_attn.q_proj.weight", floats) is floats
    assert declared.excludes("model.layers.3.self_attn.q_proj.weight")
    assert not declared.excludes(UP)
