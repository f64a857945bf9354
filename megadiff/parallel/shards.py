"""Where each rank's parameters lie in the plain model's weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Reads `name` narrowed along `dim` from `start` to `stop`.
Reader = Callable[[str, int, int, int], Tensor]


class Cut(NamedTuple):
    """The whole weight's entries `start` to `stop`, which a parameter holds from `local` on."""

    start: int
    stop: int
    local: int


class Shard(NamedTuple):
    """A parameter as cuts, along `dim`, of the plain model's weight `name`. The rest is padding."""

    parameter: nn.Parameter
    name: str
    dim: int
    cuts: list[Cut]
    replicated: bool  # Every tensor-parallel rank holds the same.

    @property
    def shape(self) -> torch.Size:
        return getattr(self.parameter, "ds_shape", self.parameter.shape)  # ZeRO-3 empties it.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def assemble(self, read: Reader) -> Tensor:
        """This parameter's value from whole weights."""
        parts = [read(self.name, self.dim, cut.start, cut.stop) for cut in self.cuts]
        if len(parts) == 1 and parts[0].shape == self.shape:
            return parts[0]
        value = torch.zeros(self.shape, device=parts[0].device if parts else None)
        for (_, target), part in zip(self.split(value), parts, strict=True):
            target.copy_(part)
        return value

    def split(self, value: Tensor) -> list[tuple[int, Tensor]]:
        """Views of a value of this parameter's, each with its start in the whole weight."""
        return [
            (cut.start, value.narrow(self.dim, cut.local, cut.stop - cut.start))
            for cut in self.cuts
        ]


def mark(parameter: Any, dim: int, cuts: list[Cut], replicated: bool = False) -> None:
    """Declare which cuts of its module's `weight` a parameter holds."""
    parameter.whole_cuts = dim, cuts
    # Without this, DeepSpeed's gradient norm counts the parameter on the first rank only.
    parameter.tensor_model_parallel = not replicated


def shards_of(network: nn.Module) -> list[Shard]:
    return [_shard(name, parameter) for name, parameter in network.named_parameters()]


def _shard(name: str, parameter: Any) -> Shard:
    if not hasattr(parameter, "whole_cuts"):
        shard = Shard(parameter, name, 0, [], replicated=True)
        return shard._replace(cuts=[Cut(0, shard.shape[0], 0)])
    (dim, cuts), module = parameter.whole_cuts, name.rpartition(".")[0]
    return Shard(parameter, f"{module}.weight", dim, cuts, not parameter.tensor_model_parallel)


def slice_reader(whole: Callable[[str], Tensor]) -> Reader:
    """A reader over whole weights that makes each once, if its cuts are read in a row."""
    last: dict[str, Tensor] = {}

    def read(name: str, dim: int, start: int, stop: int) -> Tensor:
        if name not in last:
            last.clear()
            last[name] = whole(name)
        return last[name].narrow(dim, start, stop - start)

    return read
