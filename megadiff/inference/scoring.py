"""The likelihood of single texts, such as the answers to a question."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from megadiff.diffusion.bound import DEFAULT_STEPS, bound_sums
from megadiff.diffusion.keyed import stratified
from megadiff.diffusion.packing import Example, packed_length
from megadiff.diffusion.placement import Placement
from megadiff.diffusion.sampling import content_key
from megadiff.errors import UserError
from megadiff.kernels.backends import attention_backend
from megadiff.model.network import Network

DEFAULT_REPEATS = 32
_BATCH_TOKENS = {"cpu": 4096, "cuda": 32768}


class Likelihood(NamedTuple):
    nll: float  # In nats, summed over the tokens
    stderr: float
    tokens: int


class Scorer:
    def __init__(self, network: Network) -> None:
        self.network, self.architecture = network, network.architecture

    @cached_property
    def placement(self) -> Placement:
        table = self.network.table
        dtype = self.network.layers.activations or table.dtype
        backend = attention_backend("auto", self.architecture, table.device, dtype)
        return Placement(self.architecture, table.device, backend)

    def batch_rows(self, length: int) -> int:
        return max(_BATCH_TOKENS[self.network.table.device.type] // length, 1)

    def likelihoods(
        self,
        pairs: Sequence[tuple[list[int], list[int]]],
        steps: int = DEFAULT_STEPS,
        repeats: int = DEFAULT_REPEATS,
        seed: int = 0,
    ) -> list[Likelihood]:
        """Of each text given its prompt, with every canvas's steps stratified over the repeats."""
        if steps < 1 or repeats < 2:
            raise UserError("a score needs steps of 1 or more, and repeats of 2 or more")
        canvas_len = self.architecture.diffusion.canvas_len
        repeats = 1 if self.architecture.autoregressive else repeats
        windows = [(i, window) for i, pair in enumerate(pairs) for window in self._windows(*pair)]
        lengths = [packed_length([window], canvas_len) for _, window in windows]
        # Answers to one prompt share their noise, which sharpens the comparison between them.
        keys = [content_key(ids[:prompt_len] or ids) for _, (ids, prompt_len) in windows]
        longest_first = sorted(range(len(windows)), key=lambda index: -lengths[index])
        jobs = [(index, repeat) for index in longest_first for repeat in range(repeats)]
        nats, done = torch.zeros(len(windows), repeats, dtype=torch.float64), 0
        static = self.network.table.is_cuda  # There each shape compiles, so shapes are few.
        while done < len(jobs):
            length = lengths[jobs[done][0]]
            if static:
                length = canvas_len << (length // canvas_len - 1).bit_length()
            rows = self.batch_rows(length)
            batch = jobs[done : done + rows]
            batch += batch[-1:] * (rows - len(batch)) * static
            canvases = range(length // canvas_len)
            strata = {
                index: stratified(seed, keys[index], "score", canvases, repeats)
                for index in {index for index, _ in batch}
            }
            nats[tuple(torch.tensor(batch).T)] = bound_sums(
                self.network,
                self.placement,
                [windows[index][1] for index, _ in batch],
                [keys[index] + repeat for index, repeat in batch],
                length,
                steps,
                seed,
                torch.stack([strata[index][:, repeat] for index, repeat in batch]),
            ).nats
            done += len(batch)

        owners = torch.tensor([owner for owner, _ in windows], dtype=torch.long)
        totals = nats.new_zeros(len(pairs), repeats).index_add_(0, owners, nats)
        return [
            Likelihood(float(row.mean()), _standard_error(row), len(text))
            for row, (_, text) in zip(totals, pairs, strict=True)
        ]

    def _windows(self, prompt: list[int], text: list[int]) -> Iterator[Example]:
        """The text in pieces that fit the model. Only the first has the prompt before it."""
        limit, ids = self.architecture.model.seq_len, prompt + text
        if len(prompt) >= limit:
            raise UserError(
                f"a prompt of {len(prompt)} tokens leaves no room in this model's limit of "
                f"{limit} tokens; shorten it"
            )
        for start in range(0, len(ids) if text else 0, limit):
            yield ids[start : start + limit], 0 if start else len(prompt)


def _standard_error(estimates: torch.Tensor) -> float:
    """As if they were independent, which overstates the error of stratified ones."""
    return float(estimates.std()) / math.sqrt(len(estimates)) if len(estimates) > 1 else 0.0
