"""Describes sums of matrix products to `products.c`, and LoRA layers as such sums."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.ops.codes import Codes
from treadle.ops.cpu.kernels import Kernels, Structs, address
from treadle.ops.layouts import LowRank
from treadle.runtime.device import has_amx

PAIRS, PANELS, BY_ROWS, BY_COLUMNS, CODED_ROWS, CODED_COLUMNS = range(6)


class Factor(NamedTuple):
    """The right side of a product. It takes the columns of x from `first`, and makes the result's from `left`."""

    weights: int
    form: int
    stride: int
    first: int
    depth: int
    left: int
    columns: int
    owner: object
    """What keeps the memory at `weights` alive."""


class Factors(Structs):
    """Factors that the same x is multiplied by."""

    def __init__(self, *factors: Factor) -> None:
        super().__init__(chain.from_iterable(factor[:-1] for factor in factors), factors)
        self.fields = self.address, len(factors)


class Term(NamedTuple):
    """The `rows` of x times each of some factors."""

    x: Tensor
    """In the operand's dtype, with contiguous rows."""
    factors: Factors
    rows: slice = slice(None)


def described(codes: Codes) -> Structs:
    arrays = codes.codes, codes.zeros, codes.scales, codes.table
    sizes = codes.bits, codes.group, codes.scales.itemsize == 2, codes.counts, codes.inputs
    return Structs([*(0 if each is None else each.data_ptr() for each in arrays), *sizes], codes)


class ProductKernel:
    """The C kernel that sums matrix products."""

    def __init__(self, kernels: Kernels, *, always: bool = False) -> None:
        self.kernels = kernels
        self.dtype = kernels.dtype
        # Without AMX, torch's products in bfloat16 are slower than these, or even emulated.
        self.takes_many = always or (not has_amx() if self.dtype == torch.bfloat16 else kernels.rivals_blas)
        """Whether products with many rows come here too. Otherwise they go to torch."""

    def operand(self, x: Tensor) -> Tensor:
        dtype = self.kernels.operand_dtype
        return (x if x.dtype is dtype else x.to(dtype)).contiguous()

    def factor(self, weight_KN: Tensor | Codes, *, first: int = 0, left: int = 0) -> Factor:
        if isinstance(weight_KN, Codes):
            coded = described(weight_KN)
            return Factor(coded.address, CODED_ROWS, 0, first, len(weight_KN), left, weight_KN.inputs, coded)
        depth, columns = weight_KN.shape
        down, across = weight_KN.stride()
        form, stride = (BY_ROWS, down) if across == 1 or columns == 1 else (BY_COLUMNS, across)
        if form == BY_COLUMNS and down != 1 and depth != 1:
            raise TypeError(f"This kernel takes contiguous rows or columns, not strides of {weight_KN.stride()}")
        return Factor(address(weight_KN, self.dtype), form, stride, first, depth, left, columns, weight_KN)

    def transposed(self, weight_NK: Tensor | Codes, *, first: int = 0, left: int = 0) -> Factor:
        if isinstance(weight_NK, Codes):
            coded = described(weight_NK)
            return Factor(coded.address, CODED_COLUMNS, 0, first, weight_NK.inputs, left, len(weight_NK), coded)
        return self.factor(weight_NK.T, first=first, left=left)

    def packed(self, factor: Factor) -> Factor:
        """A copy that need not be packed for each product. The sums are the same."""
        panel = self.kernels.panel
        panels = torch.empty(-(-factor.columns // panel), factor.depth, panel)  # A word for each number is enough.
        source = Factors(factor)
        self.kernels.call("pack", panels.data_ptr(), source.address)
        return factor._replace(weights=panels.data_ptr(), form=PANELS, owner=panels)

    def sum(self, y: Tensor, terms: Sequence[Term], bias: Tensor | None = None, *, adds: bool = False) -> Tensor:
        """Writes the sum of the terms into `y`, which is contiguous, in float32 or bfloat16."""
        rows, columns = y.shape
        fields: list[int] = []
        for x, factors, run in terms:
            fields += x.data_ptr(), x.stride(0), *run.indices(rows)[:2], *factors.fields
        structs = Structs(fields)
        bias = None if bias is None else bias.float()
        result = y.data_ptr(), y.itemsize, adds, rows, columns, address(bias)
        self.kernels.call("product", *result, structs.address, len(terms))
        return y

    def times(self, x: Tensor, factor: Factor, dtype: torch.dtype) -> Tensor:
        y = torch.empty(x.shape[0], factor.columns, dtype=dtype)
        return self.sum(y, [Term(self.operand(x), Factors(factor))])

    def low_rank_terms(self, x: Tensor, updates: Sequence[tuple[slice, "UpdateFactors"]]) -> list[Term]:
        """Computes the low-rank activations of an operand, and returns the terms that widen them."""
        if not updates:
            return []
        low = x.new_empty(x.shape[0], max(update.width for _, update in updates))
        self.sum(low, [Term(x, update.down, rows) for rows, update in updates])
        return [Term(low, update.up, rows) for rows, update in updates]


class UpdateFactors:
    """A LoRA update as factors, with its scale in B. Sampler and learner round it alike."""

    def __init__(self, products: ProductKernel, lora: LowRank, *, packed: bool = False) -> None:
        self.width = lora.a.shape[0]
        factors = [products.transposed(lora.a.detach().to(products.dtype))]
        for part, (b, columns) in enumerate(zip(lora.b, lora.columns, strict=True)):
            scaled = b.detach().to(products.dtype) * lora.scale
            factors.append(products.transposed(scaled, first=part * lora.rank, left=columns.start))
        down, *ups = map(products.packed, factors) if packed else factors
        self.down = Factors(down)
        self.up = Factors(*ups)
