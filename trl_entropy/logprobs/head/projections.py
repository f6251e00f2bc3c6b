"""The sources of logit tiles, each with its backward: a given tensor, or a linear layer."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import cpu
from .tiles import clamp_to_tile

# (chunk index, first column, logits) -> the gradient with respect to those logits
TileGradient = Callable[[int, int, Tensor], Tensor]
Gradients = tuple[Tensor | None, ...]


def _split_evenly(total: int, max_size: int) -> list[slice]:
    """Split `total` into nearly equal slices of about `max_size`. A small remainder would be slow or recompile."""
    count = max(1, math.ceil(total / max_size))
    size = max(1, math.ceil(total / count))
    size += -size % 64 if size > 64 else 0
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def _get_tile_shape(tokens: int, device: torch.device) -> tuple[int, int]:
    """Return the rows and columns of a tile that fits the cache of a CPU, or saturates a GPU with few launches."""
    rows, logits, max_columns = (1024, 2**21, 4096) if device.type == "cpu" else (4096, 2**25, 2**15)
    return rows, min(max_columns, logits // max(1, min(tokens, rows)))


def supports_float32_output(half: torch.dtype, device: torch.device) -> bool:
    """Return whether a matmul of `half` inputs can output float32. cuBLAS can, for bfloat16 from Ampere on."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return half == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8


class GivenLogits:
    """Logits that already exist, read in chunks of complete rows."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self.vocab_size = logits.size(1)
        rows, columns = _get_tile_shape(len(logits), logits.device)
        self.chunks = _split_evenly(len(logits), max(2, rows * columns // self.vocab_size))

    def iterate_tiles(self) -> Iterator[tuple[int, int, Tensor]]:
        for index, rows in enumerate(self.chunks):
            yield index, 0, self.logits[rows].detach()

    def backward(self, get_tile_gradient: TileGradient, targets: Tensor, needs_grad: tuple[bool, ...]) -> Gradients:
        d_logits = cpu.empty_like(self.logits)
        for index, start, tile in self.iterate_tiles():
            d_logits[self.chunks[index]] = get_tile_gradient(index, start, tile)
        return (d_logits,)


class TileCache:
    """Holds as many logit tiles as fit in `free_bytes`, from forward to backward."""

    def __init__(self, free_bytes: int) -> None:
        self.free_bytes = free_bytes
        self.tiles: dict[tuple[int, int], Tensor] = {}  # by chunk index and first column

    def store_if_fits(self, key: tuple[int, int], logits: Tensor) -> None:
        if logits.nbytes <= self.free_bytes:
            self.tiles[key] = logits
            self.free_bytes -= logits.nbytes


class LinearLogits:
    """`hidden @ weight.T + bias` in `dtype`, computed tile by tile. Backward recomputes the uncached tiles."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, *, dtype: torch.dtype, cache: TileCache
    ) -> None:
        self.cache = cache
        self.hidden = hidden
        self.weight = weight
        self.bias = bias
        self.dtype = dtype
        self.vocab_size = len(weight)
        rows, columns = _get_tile_shape(len(hidden), hidden.device)
        self.chunks = _split_evenly(len(hidden), rows)
        self.blocks = _split_evenly(self.vocab_size, columns)
        self.sum_dtype = torch.promote_types(dtype, torch.float32)
        self.rounds_products = dtype != self.sum_dtype and not supports_float32_output(dtype, hidden.device)

    def _iterate_operands(self) -> Iterator[tuple[slice, int, Tensor, Tensor, Tensor]]:
        """Yield each tile and its operands, block by block, so that a weight block is cast and differentiated once."""
        only_chunk = self.hidden.to(self.dtype) if len(self.chunks) == 1 else None
        for block in self.blocks:
            weight = self.weight[block].to(self.dtype)
            bias = None if self.bias is None else self.bias[block].to(self.dtype)
            for index, rows in enumerate(self.chunks):
                hidden = self.hidden[rows].to(self.dtype) if only_chunk is None else only_chunk
                logits = self.cache.tiles.pop((index, block.start), None)
                if logits is None:
                    logits = torch.nn.functional.linear(hidden, weight, bias)
                yield block, index, hidden, weight, logits
                del logits  # before the next tile is allocated

    def iterate_tiles(self) -> Iterator[tuple[int, int, Tensor]]:
        for block, index, _, _, logits in self._iterate_operands():
            self.cache.store_if_fits((index, block.start), logits)
            yield index, block.start, logits

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
        """Compute `total += left @ right` in float32. If `is_first`, `total` may be uninitialized."""
        if self.rounds_products:
            (total.copy_ if is_first else total.add_)(left @ right)
        elif self.dtype == self.sum_dtype:
            total.addmm_(left, right, beta=0 if is_first else 1)
        else:
            torch.addmm(total, left, right, beta=0 if is_first else 1, out_dtype=self.sum_dtype, out=total)

    def backward(self, get_tile_gradient: TileGradient, targets: Tensor, needs_grad: tuple[bool, ...]) -> Gradients:
        allocate = cpu.empty_like if self.chunks else torch.zeros_like
        d_hidden = torch.empty_like(self.hidden, dtype=self.sum_dtype) if needs_grad[0] else None
        d_weight = allocate(self.weight) if needs_grad[1] else None
        d_bias = torch.zeros_like(self.bias, dtype=self.sum_dtype) if needs_grad[2] and self.bias is not None else None
        d_target = torch.zeros_like(targets, dtype=self.sum_dtype)
        for block, index, hidden, weight, logits in self._iterate_operands():
            rows, gradient = self.chunks[index], get_tile_gradient(index, block.start, logits)
            if d_bias is not None:
                d_bias[block] += gradient.sum(0, dtype=self.sum_dtype)
            if d_weight is not None:
                in_place = d_weight.dtype == self.sum_dtype
                if index == 0:
                    d_block = d_weight[block] if in_place else torch.empty_like(weight, dtype=self.sum_dtype)
                self._add_product(d_block, gradient.T, hidden, is_first=index == 0)
                if index == len(self.chunks) - 1 and not in_place:
                    d_weight[block] = d_block
            if d_hidden is not None:
                if self.rounds_products:
                    # The target's term would dominate its tile's product and round the other terms away.
                    columns, is_inside = clamp_to_tile(targets[rows, None] - block.start, len(weight))
                    entry = gradient.gather(1, columns)
                    gradient.scatter_(1, columns, entry * ~is_inside)
                    d_target[rows] += (entry * is_inside)[:, 0]
                self._add_product(d_hidden[rows], gradient, weight, is_first=block.start == 0)
            del logits, gradient  # before the next tile is allocated
        if d_hidden is not None and self.rounds_products:
            for rows in self.chunks:
                weight = self.weight[clamp_to_tile(targets[rows], self.vocab_size)[0]].to(self.dtype)
                d_hidden[rows].addcmul_(d_target[rows, None], weight)
        return d_hidden, d_weight, d_bias
