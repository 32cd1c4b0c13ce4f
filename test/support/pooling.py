"""Tiny checkpoints that embed or score, and a way to run them in a LocalEngine."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from chitu.protocol.messages import Request

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "yes", "no", *(f"w{i}" for i in range(90))]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
DECODER = {"num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "mpnet": {},
    "modernbert": {
        "local_attention": 12,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 2,
        "sep_token_id": 3,
    },
    "nomic_bert": {},
    "qwen3": DECODER,
    "gemma3_text": DECODER
    | {
        "use_bidirectional_attention": True,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
}


def save(folder, family, kind=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = kind.from_config(config)
    for name, weight in model.named_parameters():  # so that every bias and norm matters
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.data.normal_(float(is_gain), 1.0 if "relative" in name else 0.15)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    segments = ["token_type_ids"] * (family in ("bert", "nomic_bert"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        sep_token="[SEP]",
        cls_token="[CLS]",
        model_max_length=190,
        model_input_names=["input_ids", "attention_mask", *segments],
    ).save_pretrained(folder)
    return str(folder)


def pooled(engine, prompts, poolings):
    scheduler, outputs = engine.engine.scheduler, {}
    for i, (prompt, pooling) in enumerate(zip(prompts, poolings, strict=True)):
        scheduler.add(Request(id=i, prompt=prompt, max_tokens=0, pooling=pooling), 0.0)
    while not scheduler.idle:
        outputs |= {output.id: output for output in engine.engine.step()}
    assert {output.finish for output in outputs.values()} == {"stop"}
    return np.stack([np.frombuffer(outputs[i].pooled, "<f4") for i in range(len(prompts))])
