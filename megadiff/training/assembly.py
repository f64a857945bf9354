"""From a config to this rank's network and the kernels that run it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from megadiff.config.architecture import Architecture
from megadiff.config.schema import Config
from megadiff.kernels.backends import attention_backend
from megadiff.kernels.precision import DTYPES, activation_dtype
from megadiff.model.network import Network
from megadiff.parallel.layers import ShardedLayers
from megadiff.parallel.placement import ShardedPlacement
from megadiff.parallel.ranks import Ranks


def compiles(config: Config, ranks: Ranks) -> bool:
    return ranks.device.type == "cuda" if config.train.compile is None else config.train.compile


def build_layers(config: Config, ranks: Ranks) -> ShardedLayers:
    weights = DTYPES[config.precision.dtype]
    activations = activation_dtype(weights, ranks.device)
    return ShardedLayers(ranks, config.parallel.sequence, weights, activations)


def build_network(
    config: Config, architecture: Architecture, ranks: Ranks, layers: ShardedLayers
) -> Network:
    """With weights that are not yet set."""
    with torch.device(ranks.device):
        network = Network(architecture, layers).to(layers.weights)
    block: Any
    for block in network.blocks:
        if compiles(config, ranks):
            # The embedding stays eager: its compiled backward pass differs from run to run.
            block.before_attention = _compiled(block.before_attention)
            block.after_attention = _compiled(block.after_attention)
        if config.train.recompute:
            block.forward = partial(layers.recompute, block.forward)
    return network


def build_placement(
    config: Config, architecture: Architecture, ranks: Ranks, layers: ShardedLayers
) -> ShardedPlacement:
    dtype = layers.activations or layers.weights
    backend = attention_backend(config.kernels.attention, architecture, ranks.device, dtype)
    head = layers.head(architecture.vocab_size)
    if compiles(config, ranks):
        head = dataclasses.replace(head, exponentiate_=_compiled(head.exponentiate_))
    return ShardedPlacement(architecture, ranks, backend, head, config.parallel.context_mode)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Inductor's timing-based choices would change the numerics between runs. Shapes are static
    # so that a resumed run, which meets them in another order, builds the same kernels.
    return torch.compile(function, dynamic=False, options={"deterministic": True})
