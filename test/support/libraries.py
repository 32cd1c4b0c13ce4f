"""Stand-ins for the GPU libraries, in plain torch.

A call is bound to the signature in the library's own package, and its tables are read as the
library documents them.
"""

import ast
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch


@cache
def definitions(package, path):
    found = sorted(Path(sys.prefix, "share/libraries").glob(f"{package}==*/{path}"))
    if not found:
        pytest.skip(f"the source of {package} is missing: .ci/tools fetches it")
    tree, names = ast.parse(found[-1].read_text()), {}
    for node in tree.body:
        for each in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(each, ast.FunctionDef):  # the last comes after any overloads
                names[each.name if each is node else f"{node.name}.{each.name}"] = each
    return names


@cache
def real(package, path, name):
    """A function with that one's parameters and defaults, which gives back its arguments."""
    node = definitions(package, path)[name]
    for parameter in ast.walk(node.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    scope = {"SimpleNamespace": SimpleNamespace, "ActivationType": Mock(), "_UNSET": None}
    exec(f"def bind({ast.unparse(node.args)}): return SimpleNamespace(**locals())", scope)
    return scope["bind"]


def attention(q, k, v, pages, length, scale, causal, left, cap=0.0):
    """k and v are [pages, page_size, heads, width]. The last query is at the last key."""
    assert q.dtype in (torch.float16, torch.bfloat16) and q.stride(-1) == k.stride(-1) == 1
    assert pages.dtype == torch.int32 and 0 < length <= len(pages) * k.shape[1]
    age = torch.arange(length - len(q), length)[:, None] - torch.arange(length)
    hidden = ((age < 0) & causal) | ((age > left) & (left >= 0))
    k, v = (x[pages].float().flatten(0, 1)[:length] for x in (k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1)[~hidden.all(0)] for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    weights = scores.masked_fill(hidden[:, ~hidden.all(0)], -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, v).to(q.dtype)


def ranges(ends):
    assert ends.dtype == torch.int32 and ends[0] == 0
    return list(map(slice, ends[:-1].tolist(), ends[1:].tolist()))


class FlashMla:
    where = ("flash-mla", "flash_mla/flash_mla_interface.py")

    def get_mla_metadata(self, *args, **kwargs):
        return real(*self.where, "get_mla_metadata")(*args, **kwargs), "splits"

    def flash_mla_with_kvcache(self, *args, **kwargs):
        a = real(*self.where, "flash_mla_with_kvcache")(*args, **kwargs)
        planned = a.tile_scheduler_metadata
        assert planned.cache_seqlens.equal(a.cache_seqlens) and a.num_splits == "splits"
        assert planned.num_heads_per_head_k == a.q.shape[1] * a.q.shape[2]
        assert a.k_cache.shape[1:] == (64, planned.num_heads_k, 576)
        cache, how = (a.k_cache, a.k_cache[..., : a.head_dim_v]), (a.softmax_scale, a.causal, -1)
        each = zip(a.q, a.block_table, a.cache_seqlens.tolist(), strict=True)
        return torch.stack([attention(q, *cache, *rest, *how) for q, *rest in each]), "lse"


class Wrapper:
    """In a graph, a run sees only the buffers that it was given, which a plan must fit."""

    def __init__(self, *args, **kwargs):
        self.made = self.real("__init__")(self, *args, **kwargs)
        assert self.made.float_workspace_buffer.numel() >= 128 << 20

    def real(self, method):
        return real("flashinfer-python", self.path, f"{self.name}.{method}")

    def keep(self, tables, buffers):
        assert all(table.dtype == torch.int32 for table in tables)
        if not self.made.use_cuda_graph:
            return tables
        for table, name in zip(tables, buffers, strict=True):
            buffer = getattr(self.made, name)
            assert len(table) == len(buffer) or "indices" in name
            buffer[: len(table)] = table
        return [getattr(self.made, name) for name in buffers]

    def keep_paged(self, a, query_ends, tables, buffers=()):
        page_ends, self.pages, last = self.keep(tables, buffers)
        assert ((last > 0) & (last <= a.page_size)).all()
        lengths = (page_ends.diff() - 1) * a.page_size + last
        self.sequences = list(zip(ranges(query_ends), ranges(page_ends), lengths, strict=True))
        self.planned = a

    def run(self, *args, **kwargs):
        a, p = self.real("run")(self, *args, **kwargs), self.planned
        k, v = (x.transpose(1, 2) if self.made.kv_layout == "HND" else x for x in a.paged_kv_cache)
        width = getattr(p, "head_dim", None) or p.head_dim_qk
        assert k.shape[1:] == v.shape[1:] == (p.page_size, p.num_kv_heads, width)
        assert (a.q.dtype, k.dtype, a.q.shape[1]) == (p.q_data_type, p.kv_data_type, p.num_qo_heads)
        how = (p.sm_scale, getattr(p, "causal", False), p.window_left, p.logits_soft_cap)
        a.out.copy_(self.attend(a.q, k, v, *how))

    def attend(self, q, k, v, *how):
        each = self.sequences
        assert each[-1][0].stop == len(q)
        return torch.cat([attention(q[a], k, v, self.pages[b], int(n), *how) for a, b, n in each])


class Prefill(Wrapper):
    path, name = "flashinfer/prefill.py", "BatchPrefillWithPagedKVCacheWrapper"

    def plan(self, *args, **kwargs):
        a = self.real("plan")(self, *args, **kwargs)
        assert len(a.paged_kv_indices) == a.paged_kv_indptr[-1]
        tables = [a.paged_kv_indptr, a.paged_kv_indices, a.paged_kv_last_page_len]
        self.keep_paged(a, a.qo_indptr, tables)


class Decode(Wrapper):
    path, name = "flashinfer/decode.py", "BatchDecodeWithPagedKVCacheWrapper"

    def plan(self, *args, **kwargs):
        self.real("plan")(self, *args, **kwargs)
        a = self.real("_plan_impl")(self, *args, **kwargs)  # which names the keywords
        assert len(a.indices) == a.indptr[-1]
        buffers = [f"paged_kv_{name}_buffer" for name in ("indptr", "indices", "last_page_len")]
        one_each = torch.arange(len(a.indptr), dtype=torch.int32)
        self.keep_paged(a, one_each, [a.indptr, a.indices, a.last_page_len], buffers)


class Latents(Wrapper):
    path, name = "flashinfer/mla/_batch_mla/_wrapper.py", "BatchMLAPagedAttentionWrapper"

    def plan(self, *args, **kwargs):
        self.planned = a = self.real("plan")(self, *args, **kwargs)
        names = ["qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"]
        tables = self.keep([getattr(a.metadata, name) for name in names], names)
        query_ends, page_ends, self.pages, lengths = tables
        assert (page_ends.diff() == -(-lengths // a.page_size)).all()
        self.sequences = list(zip(ranges(query_ends), ranges(page_ends), lengths, strict=True))

    def run(self, *args, **kwargs):
        a, p = self.real("run")(self, *args, **kwargs), self.planned
        assert a.kv_cache.shape[1:] == (p.page_size, p.head_dim_ckv + p.head_dim_kpe)
        assert a.query.shape[1] == p.num_heads and a.kv_cache.dtype == p.kv_data_type
        k = a.kv_cache[:, :, None]
        a.out.copy_(self.attend(a.query, k, k[..., : p.head_dim_ckv], p.sm_scale, p.causal, -1))


def _csr(*args, **kwargs):
    path = "flashinfer/mla/_batch_mla/_contracts.py"
    return real("flashinfer-python", path, "MLAPlanMetadata.csr")(None, *args, **kwargs)


class FlashInfer:
    BatchPrefillWithPagedKVCacheWrapper = Prefill
    BatchDecodeWithPagedKVCacheWrapper = Decode
    mla = SimpleNamespace(
        BatchMLAPagedAttentionWrapper=Latents, MLAPlanMetadata=SimpleNamespace(csr=_csr)
    )
    where = ("flashinfer-python", "flashinfer/sampling.py")

    def cutlass_fused_moe(self, *args, **kwargs):
        path = "flashinfer/fused_moe/core.py"
        a = real("flashinfer-python", path, "cutlass_fused_moe")(*args, **kwargs)
        ids, stacks = a.token_selected_experts, (a.fc1_expert_weights, a.fc2_expert_weights)
        assert a.use_deepseek_fp8_block_scale and ids.dtype == torch.int32
        assert all(
            x.is_contiguous()
            for x in (a.input, ids, a.token_final_scales, *stacks, *a.quant_scales)
        )
        assert ids.min() >= 0 and ids.max() < a.ep_size * len(stacks[0]) and a.ep_rank == 0
        first, second = (
            codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            for codes, scales in zip(stacks, a.quant_scales, strict=True)
        )
        up, gate = (a.input.float() @ first.mT).chunk(2, 2)
        shares = ((ids == torch.arange(len(first))[:, None, None]) * a.token_final_scales).sum(2)
        a.output.copy_(((up * gate * gate.sigmoid()) @ second.mT * shares[..., None]).sum(0))

    def top_k_renorm_probs(self, *args, **kwargs):
        a = real(*self.where, "top_k_renorm_probs")(*args, **kwargs)
        least = a.probs.sort(descending=True).values.gather(1, a.top_k[:, None].long() - 1)
        return torch.nn.functional.normalize(a.probs * (a.probs >= least), 1)

    def top_p_renorm_probs(self, *args, **kwargs):
        a = real(*self.where, "top_p_renorm_probs")(*args, **kwargs)
        ordered = a.probs.sort(descending=True).values
        last = (ordered.cumsum(1)[:, :-1] < a.top_p[:, None]).sum(1, keepdim=True)
        return torch.nn.functional.normalize(a.probs * (a.probs >= ordered.gather(1, last)), 1)


STAND_INS = {"flash_mla": FlashMla(), "flashinfer": FlashInfer()}
