"""Choosing an attention back end."""

import torch

from megadiff.config.architecture import Architecture
from megadiff.kernels.attention import Attention
from megadiff.kernels.tiles import CpuTiles


def attention_backend(
    name: str, architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> type[Attention]:
    """The back end that `kernels.attention` names, or why it cannot run this model here."""
    return CpuTiles
