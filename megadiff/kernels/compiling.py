"""torch.compile, set so that a resumed run builds the same kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Exponentiate = Callable[[Tensor, int], tuple[Tensor, Tensor]]
_COMPILED_ROWS = (8192, 4096, 2048, 1024, 512)


def compiled(function: Callable[..., Any], fullgraph: bool = False) -> Callable[..., Any]:
    # Inductor's timing-based choices would change the numerics between runs. Shapes are static
    # because a resumed run meets them in another order, and the first would shape the kernel.
    options: dict[str, Any] = {"deterministic": True}
    return torch.compile(function, fullgraph=fullgraph, dynamic=False, options=options)


def compiled_for_any_rows(exponentiate_: Exponentiate) -> Exponentiate:
    """A ragged chunk is cut into a few fixed sizes, and its last rows run eagerly."""
    fast = compiled(exponentiate_)

    def in_pieces(logits: Tensor, real: int) -> tuple[Tensor, Tensor]:
        pieces = []
        for rows in _COMPILED_ROWS:
            while len(logits) >= rows:
                # Detached, or the compiler would take a view's offset for part of its shape.
                pieces.append(fast(logits[:rows].detach(), real))
                logits = logits[rows:]
        if len(logits):
            pieces.append(exponentiate_(logits, real))
        tops, totals = zip(*pieces, strict=True)
        return pieces[0] if len(pieces) == 1 else (torch.cat(tops), torch.cat(totals))

    return in_pieces
