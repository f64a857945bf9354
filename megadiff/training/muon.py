"""Muon's orthogonalisation, on whole matrices whatever the layout."""

from collections.abc import Sequence
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from megadiff.parallel.shards import Shard, slice_reader
from megadiff.parallel.state import State
from megadiff.training.optimizer import DIRECTION


def orthogonalised(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, scaled to the size of an AdamW update so one rate serves both."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / matrix.norm().clamp_min(1e-20)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445
        )
    return (x.T if tall else x).float().contiguous() * (0.2 * max(matrix.shape) ** 0.5)


def orthogonalise_directions(state: State, shards: Sequence[Shard]) -> None:
    """The ranks of a ZeRO group take a matrix each, then pass their results round."""
    matrices = [list(parts) for _, parts in groupby(shards, key=lambda shard: shard.name)]
    group = state.ranks.zero_group
    for start in range(0, len(matrices), group.size()):
        turn = matrices[start : start + group.size()]
        wholes = {parts[0].name: state.whole(DIRECTION, parts) for parts in turn}
        for name in list(wholes)[group.rank() :][:1]:
            wholes[name] = orthogonalised(wholes[name])
        for owner, parts in enumerate(turn):
            if group.size() > 1:
                dist.broadcast(wholes[parts[0].name], group=group, group_src=owner)
            state.write(DIRECTION, parts, slice_reader(wholes.__getitem__))
