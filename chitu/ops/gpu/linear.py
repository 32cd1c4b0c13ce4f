"""Chooses the kernel of each matrix product on a GPU: cuBLAS wherever it fits, or else ours."""

import torch
from torch import Tensor
from torch.nn import functional

from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.weights import GpuMatrix, StackedWeights
from chitu.ops.triton import dequantize, gemm
from chitu.ops.triton.pointwise import quantize_fp8

FP8_BLOCK = 128  # the side of the blocks that libraries take scales for
OWN_FP8_ROWS = 64  # up to this many, ours splits the inputs to fill the GPU


def has_fp8_blocks(weights: GpuMatrix | StackedWeights) -> bool:
    encoding = weights.encoding
    blocks = (encoding.block_rows, encoding.group_size, encoding.scale_dtype)
    return weights.operand == torch.float8_e4m3fn and blocks == (
        FP8_BLOCK,
        FP8_BLOCK,
        torch.float32,
    )


class Products:
    def __init__(self, gpu: Gpu, dtype: torch.dtype, *, block_scaled_mm: bool = False) -> None:
        """`block_scaled_mm` says that cuBLAS can multiply FP8 blocks here."""
        self._gpu, self._dtype, self._block_scaled_mm = gpu, dtype, block_scaled_mm

    def by_cublas(self, x: Tensor, stack: StackedWeights) -> bool:
        """cuBLAS picks its order of sums by the number of rows, so it is not batch-invariant."""
        if self._gpu.batch_invariant or (stack.operand, x.dtype) == (torch.float32, torch.bfloat16):
            return False
        whole = stack.outputs % FP8_BLOCK == stack.inputs % (4 * FP8_BLOCK) == 0
        takes_fp8 = self._block_scaled_mm and whole and stack.bias is None and len(x) > OWN_FP8_ROWS
        return stack.is_plain or (takes_fp8 and has_fp8_blocks(stack))

    def linear(self, x: Tensor, stack: StackedWeights) -> Tensor:
        dtype = torch.float32 if stack.gives_float32 else self._dtype
        if not self.by_cublas(x, stack):
            return self.in_triton(x, stack, self._gpu.empty((len(x), stack.outputs), dtype))
        if not stack.is_plain:
            return self._scaled_mm(x, stack)
        bias = None if stack.bias is None else stack.bias[0]
        return functional.linear(x.to(stack.operand), stack.parts.codes[0], bias).to(dtype)

    def linear_by_head(self, x: Tensor, stack: StackedWeights) -> Tensor:
        y = self._gpu.empty((*x.shape[:2], stack.outputs), self._dtype)
        if self.by_cublas(x, stack) and stack.operand == x.dtype == y.dtype and stack.bias is None:
            torch.bmm(x.transpose(0, 1), stack.parts.codes.mT, out=y.transpose(0, 1))
            return y
        return self.in_triton(x, stack, y)

    def in_triton(
        self, x: Tensor, stack: StackedWeights, y: Tensor, epilogue: gemm.Epilogue | None = None
    ) -> Tensor:
        tile = gemm.gemm_tile(self._gpu, stack, len(x), x.dtype)
        gemm.gemm(self._gpu, x, stack, y, tile, None, epilogue)
        return y

    def dequantized(self, stack: StackedWeights) -> Tensor:
        """[entries, outputs, inputs]."""
        if stack.is_plain:
            return stack.parts.codes.to(self._dtype)
        y = self._gpu.empty((*stack.parts.codes.shape[:2], stack.inputs), self._dtype)
        dequantize.embed(self._gpu, None, stack, 1.0, 0, y.flatten(0, 1))
        return y

    def _scaled_mm(self, x: Tensor, stack: StackedWeights) -> Tensor:
        codes, scales = quantize_fp8(self._gpu, x, FP8_BLOCK)
        weights, weight_scales, *_ = stack.parts
        assert weight_scales is not None
        y = functional.scaled_mm(
            codes,
            weights[0].view(codes.dtype).T,
            scales.T,
            functional.ScalingType.BlockWise1x128,
            weight_scales[0].T,
            functional.ScalingType.BlockWise128x128,
            output_dtype=self._dtype,
        )
        return y[: len(x)]
