"""A KV cache of int8 or int4 levels in torch, rounded as the kernels round it."""

import torch
from torch import Tensor
from torch.nn import functional

from paddock.models.graph.cache import padded

Slots = tuple[Tensor, Tensor]  # pages, and places in them


class LevelCache:
    """Holds heads turned by a Hadamard matrix, which spreads their few large dimensions."""

    def __init__(
        self, pages: Tensor, kv_format: str, block_size: int, heads: int, head_size: int
    ) -> None:
        self._is_nibbles, self._head_size = kv_format == "int4", head_size
        size, shape = padded(head_size, 16), (block_size, heads, -1)
        scale_bytes = 4 * block_size * heads
        self._levels = torch.unflatten(pages[:, :-scale_bytes], 1, shape)
        self._scales = torch.unflatten(pages[:, -scale_bytes:].view(torch.float32), 1, shape)
        signs = torch.ones(1, 1)
        while size % (2 * len(signs)) == 0:
            signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
        self._signs, self._gain = signs.to(pages.device), float(len(signs) ** -0.5)

    def turn(self, heads: Tensor) -> Tensor:
        return self._spread(heads) * self._gain

    def turn_back(self, heads: Tensor) -> Tensor:
        return self.turn(heads)[..., : self._head_size]

    def write(self, slots: Slots, heads: Tensor) -> None:
        spread = self._spread(heads)
        peaks = spread.abs().amax(-1, keepdim=True)
        most = torch.full_like(peaks, 8 if self._is_nibbles else 127)
        scaled = spread * (most / peaks.clamp(min=1e-30))
        if self._is_nibbles:
            levels = (scaled + 7.5).clamp(0, 15).round()
            steps = levels - 7.5
            scales = (spread * steps).sum(-1, keepdim=True) / steps.square().sum(-1, keepdim=True)
            low, high = levels.chunk(2, -1)
            levels = low + 16 * high
        else:
            levels, scales = scaled.round() + 128, peaks / 127
        self._levels[slots] = levels.to(torch.uint8)
        self._scales[slots] = scales * self._gain

    def read(self, slots: Slots) -> Tensor:
        levels = self._levels[slots]
        if self._is_nibbles:
            return (torch.cat([levels & 15, levels >> 4], -1) - 7.5) * self._scales[slots]
        return (levels - 128.0) * self._scales[slots]

    def _spread(self, heads: Tensor) -> Tensor:
        whole = functional.pad(heads, (0, -heads.shape[-1] % 16))
        return (torch.unflatten(whole, -1, (-1, len(self._signs))) @ self._signs).flatten(-2)
