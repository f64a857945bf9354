"""Initial weights: a pure function of the seed and a weight's name, whatever the layout."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from megadiff.config.architecture import Architecture
from megadiff.model.network import Network


def initial_weight(
    architecture: Architecture, seed: int, name: str, shape: Sequence[int], adapting: bool = False
) -> Tensor:
    """A whole weight in fp32. When `adapting` a trained model, time starts with no effect."""
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    silent = ("bias", "self_cond.weight", "modulation.weight", *["time_out.weight"] * adapting)
    if name.endswith(silent):
        return torch.zeros(shape)
    key = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(key))
    return torch.empty(shape).normal_(std=architecture.model.init_std, generator=generator)


def initial_network(architecture: Architecture, seed: int = 0) -> Network:
    """A plain network with the weights that training starts from."""
    network = Network(architecture)
    for name, weight in network.named_parameters():
        weight.data = initial_weight(architecture, seed, name, weight.shape)
    return network
