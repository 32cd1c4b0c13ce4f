"""Random LoRA adapters for the tiny checkpoints, saved by PEFT."""

from copy import deepcopy

import torch
from peft import LoraConfig, get_peft_model

from support.checkpoints import random_model


def save_adapter(folder, family, seed=0, **lora):
    """Gives the model with the adapter on it."""
    config = LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | lora)
    model = get_peft_model(deepcopy(random_model(family)), config).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():
        if ".lora_" in name:  # B starts as zeros, which would hide a mistake
            tensor.data.normal_(0.0, 0.5 * tensor.shape[-1] ** -0.5, generator=generator)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model
