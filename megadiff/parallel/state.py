"""Between ranks' partitions of the training state and whole tensors, one tensor at a time."""

from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megadiff.checkpoint.manifest import Piece
from megadiff.model.network import Network, weight_shapes
from megadiff.parallel.ranks import Ranks
from megadiff.parallel.shards import Reader, Shard, shards_of
from megadiff.parallel.zero import Zero


class State:
    """A `kind` is the master weights or one of the optimizer's states. All calls are collective."""

    def __init__(self, zero: Zero, ranks: Ranks, network: Network) -> None:
        self.zero, self.ranks = zero, ranks
        self.shards, self.shapes = shards_of(network), weight_shapes(network.architecture)

    def write(self, kind: str, shards: Iterable[Shard], read: Reader) -> None:
        for shard in shards:
            self.zero.set(shard.parameter, kind, shard.assemble(read))

    def pieces(self, kinds: Mapping[str, Sequence[Shard]]) -> list[Piece]:
        """This rank's share of the state in host memory. Shares are near equal in bytes."""
        group, pieces = self.ranks.zero_group, []
        loads = [0] * group.size()
        for kind, shards in kinds.items():
            for shard in sorted(filter(self._speaks_for, shards), key=lambda shard: -shard.size):
                value = self.zero.get(shard.parameter, kind)
                writer = loads.index(min(loads))
                loads[writer] += shard.size
                if writer == group.rank():
                    pieces += [
                        Piece(
                            kind,
                            shard.name,
                            self.shapes[shard.name],
                            shard.dim,
                            start,
                            part.to("cpu", copy=True).contiguous(),
                        )
                        for start, part in shard.split(value)
                    ]
        return pieces

    def whole(self, kind: str, shards: Sequence[Shard]) -> Tensor:
        """The whole tensor of which these parameters hold cuts, on every rank."""
        if self.ranks.layout.tensor == 1:
            return self.zero.get(shards[0].parameter, kind)
        whole = torch.zeros(self.shapes[shards[0].name], device=self.ranks.device)
        for shard in filter(self._speaks_for, shards):
            for start, part in shard.split(self.zero.get(shard.parameter, kind)):
                whole.narrow(shard.dim, start, part.shape[shard.dim]).copy_(part)
        dist.all_reduce(whole, group=self.ranks.tensor_group)
        return whole

    def _speaks_for(self, shard: Shard) -> bool:
        return not shard.replicated or self.ranks.tensor_group.rank() == 0
