import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from chitu.checkpoint import open_checkpoint
from chitu.config.schema import ModelConfig
from chitu.text.loading import load_tokenizer
from chitu.text.tokenizer import FastTokenizer
from support.server import SMOLLM


@pytest.fixture(scope="session")
def smollm_folder():
    return open_checkpoint(SMOLLM).hf_folder()


@pytest.fixture(scope="session")
def smollm(smollm_folder):
    return load_tokenizer(ModelConfig(ckpt_dir=str(smollm_folder)))


@pytest.fixture(scope="session")
def sentencepiece_backend():
    """Built as Llama 2's is: a leading space, bytes by name, and a BOS."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["▁", "a", "b", "▁a", "▁b", "▁▁"]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁")]
    vocabulary = {name: token for token, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.add_special_tokens(names[:3])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return backend


@pytest.fixture(scope="session")
def sentencepiece(sentencepiece_backend):
    return FastTokenizer(sentencepiece_backend, {"bos_token": "<s>"})


@pytest.fixture(scope="session")
def marked(smollm_folder, smollm):
    """SmolLM's, with a token for each tag that has one in some model."""
    backend = tokenizers.Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
    deepseek = ["calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep"]
    backend.add_special_tokens(
        [*(f"<｜tool▁{name}｜>" for name in deepseek), "｜DSML｜", "<|tool_call|>", "<think>"]
    )
    backend.add_special_tokens(
        [
            *(
                f"<|{name}|>"
                for name in ("start", "end", "channel", "message", "constrain", "call")
            ),
            *(f"<|tool_call{name}|>" for name in ("_begin", "_argument_begin", "_end", "_start")),
            *(f"<|tool_calls_section_{name}|>" for name in ("begin", "end")),
            *("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>"),
            *("<channel|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]"),
            "[/THINK]",
        ]
    )
    plain = ["tool_call", "arg_key", "arg_value"]
    backend.add_tokens(["</think>", *(f"<{slash}{tag}>" for tag in plain for slash in ("", "/"))])
    return FastTokenizer(backend, smollm.named_tokens)
