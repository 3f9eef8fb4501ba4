"""Describes sums of matrix products to `products.c`, and LoRA layers as such sums."""

import ctypes
from collections.abc import Sequence
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from treadle.ops.codes import Codes
from treadle.ops.layouts import LowRank
from treadle.runtime.device import has_amx

PAIRS, BY_ROWS, BY_COLUMNS, CODED_ROWS, CODED_COLUMNS = range(5)
_RESULT, _ROWS, _FACTOR = Struct("6q").pack, Struct("4q").pack, Struct("6q").pack


def in_pairs(address: int, depth: int, columns: int) -> bytes:
    return _FACTOR(address, PAIRS, 0, depth, 0, columns)


def described(codes: Codes) -> ctypes.Array[ctypes.c_int64]:
    arrays = codes.codes, codes.zeros, codes.scales, codes.table
    sizes = codes.bits, codes.group, codes.scales.itemsize == 2, codes.counts, codes.inputs
    return (ctypes.c_int64 * 9)(*(0 if each is None else each.data_ptr() for each in arrays), *sizes)


def term(x: Tensor, factor: bytes, rows: slice = slice(None), first: int = 0) -> bytes:
    """Some rows of an operand, from its column `first`, times a factor."""
    (top, bottom, _), stride = rows.indices(x.shape[0]), x.stride(0)
    return _ROWS(x.data_ptr() + (top * stride + first) * x.itemsize, stride, top, bottom) + factor


class ProductKernel:
    """Factors and terms hold only addresses, so their tensors must be kept until `sum` returns."""

    def __init__(self, library: Any, dtype: torch.dtype) -> None:
        self._product, self.dtype, self.panel = library.product, dtype, library.panel_columns()
        self.operand_dtype = torch.bfloat16 if library.operand_size() == 2 else torch.float32
        # Without AMX, torch's products in bfloat16 are slower than these, or even emulated.
        self.takes_many = not has_amx() if dtype == torch.bfloat16 else bool(library.outruns_blas())

    def operand(self, x: Tensor) -> Tensor:
        return (x if x.dtype is self.operand_dtype else x.to(self.operand_dtype)).contiguous()

    def factor(self, weight_KN: Tensor, left: int = 0) -> bytes:
        """The right side of a product, whose columns of the result start at `left`."""
        (depth, columns), (down, across) = weight_KN.shape, weight_KN.stride()
        form, stride = (BY_ROWS, down) if across == 1 or columns == 1 else (BY_COLUMNS, across)
        if weight_KN.dtype is not self.dtype or (form == BY_COLUMNS and down != 1 and depth != 1):
            raise TypeError(f"This kernel takes lines of {self.dtype}, not {weight_KN.dtype} at {weight_KN.stride()}")
        return _FACTOR(weight_KN.data_ptr(), form, stride, depth, left, left + columns)

    def sum(self, y: Tensor, terms: Sequence[bytes], bias: Tensor | None = None, *, adds: bool = False) -> Tensor:
        """Writes into `y`, which is contiguous, in float32 or bfloat16."""
        bias = None if bias is None else bias.float()
        result = _RESULT(y.data_ptr(), y.itemsize, adds, *y.shape, 0 if bias is None else bias.data_ptr())
        self._product(result, b"".join(terms), len(terms), torch.get_num_threads())
        return y

    def times(self, x: Tensor, weight_KN: Tensor, dtype: torch.dtype) -> Tensor:
        x = self.operand(x)
        return self.sum(torch.empty(len(x), weight_KN.shape[1], dtype=dtype), [term(x, self.factor(weight_KN))])

    def times_codes(self, x: Tensor, codes: Codes, *, transposed: bool) -> Tensor:
        form, columns = (CODED_COLUMNS, len(codes)) if transposed else (CODED_ROWS, codes.inputs)
        operand, weights = self.operand(x), described(codes)
        factor = _FACTOR(ctypes.addressof(weights), form, 0, x.shape[1], 0, columns)
        return self.sum(x.new_empty(len(x), columns), [term(operand, factor)])

    def low_rank_terms(self, x: Tensor, updates: Sequence[tuple[slice, "UpdateFactors"]]) -> tuple[Tensor, list[bytes]]:
        """The low-rank activations of an operand, and the terms that widen them."""
        low = x.new_empty(x.shape[0], max(update.width for _, update in updates))
        self.sum(low, [term(x, update.down, rows) for rows, update in updates])
        return low, [term(low, up, rows, first) for rows, update in updates for first, up in update.ups]


class UpdateFactors:
    """A copy of a LoRA update as factors, with its scale in B. Sampler and learner round it alike."""

    def __init__(self, products: ProductKernel, lora: LowRank) -> None:
        self.a = lora.a.detach().to(products.dtype).T.contiguous()
        self.b = [(b.detach().to(products.dtype) * lora.scale).T.contiguous() for b in lora.b]
        self.width, self.down = self.a.shape[1], products.factor(self.a)
        parts = enumerate(zip(self.b, lora.columns, strict=True))
        self.ups = [(part * lora.rank, products.factor(b, columns.start)) for part, (b, columns) in parts]
