"""Generation: prompts go into the KV cache, then canvas after canvas is denoised."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadiff.config.architecture import Architecture
from megadiff.config.sampling import Sampling
from megadiff.diffusion.keyed import uniform
from megadiff.diffusion.samplers import DRAWS_PER_TOKEN, noise_canvas
from megadiff.diffusion.sampling_passes import Passes
from megadiff.errors import UserError
from megadiff.model.network import Network

DEFAULT_NEW_TOKENS = 256
DEFAULT_BATCH_SIZE = 16
Prompt = Sequence[int]


class Frame(NamedTuple):
    """Each row's next tokens: a draft of the open canvas, or the final ones."""

    tokens: Tensor
    final: bool


def content_key(ids: Prompt) -> int:
    """A sample number for `uniform` that follows from some tokens alone."""
    return int.from_bytes(hashlib.blake2b(array("q", ids), digest_size=7).digest(), "little")


def sample_keys(prompts: Sequence[Prompt]) -> list[int]:
    """A row's noise follows from its prompt and from how many equal prompts come before it."""
    seen: Counter[int] = Counter()
    keys = []
    for key in map(content_key, prompts):
        keys.append(key + seen[key])
        seen[key] += 1
    return keys


def fresh_seed() -> int:
    """From torch's generator, so that `torch.manual_seed` repeats it."""
    return int(torch.randint(2**31, ()))


def context_limit(architecture: Architecture) -> int | None:
    """The most tokens in a prompt and its continuation; None when every layer has a window."""
    model = architecture.model
    return model.seq_len if None in model.windows else None


def checked_length(architecture: Architecture, prompt: Prompt, new_tokens: int | None) -> int:
    """How many tokens to generate after this prompt."""
    if prompt and not 0 <= min(prompt) <= max(prompt) < architecture.vocab_size:
        raise UserError(f"a prompt's ids must be from 0 to {architecture.vocab_size - 1}")
    if new_tokens is not None and new_tokens < 1:
        raise UserError(f"max_new_tokens must be 1 or more, not {new_tokens}")
    if (limit := context_limit(architecture)) is None:
        return new_tokens or DEFAULT_NEW_TOKENS
    room = limit - len(prompt)
    if room < (new_tokens or 1):
        mend = f"ask for at most {room} new tokens" if room > 0 else "shorten the prompt"
        raise UserError(
            f"a prompt of {len(prompt)} tokens and {new_tokens or 1} new ones exceed this "
            f"model's limit of {limit} tokens; {mend}"
        )
    return new_tokens or min(room, DEFAULT_NEW_TOKENS)


class Decoder:
    def __init__(self, network: Network) -> None:
        self.network, self.architecture = network, network.architecture
        # On a GPU the last call's cache and graphs are kept for a next call of the same shape.
        self._idle: dict[Any, Passes] = {}

    def complete(
        self,
        prompts: Sequence[Prompt],
        new_tokens: int | None,
        sampling: Sampling,
        seed: int,
        batch_size: int = DEFAULT_BATCH_SIZE,
    ) -> list[list[int]]:
        """Each prompt's continuation, with its end-of-text if it stopped there."""
        lengths = [checked_length(self.architecture, prompt, new_tokens) for prompt in prompts]
        keys, results = sample_keys(prompts), [list[int]() for _ in prompts]
        order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            batch, batch_keys = [prompts[row] for row in rows], [keys[row] for row in rows]
            longest = max(lengths[row] for row in rows)
            frames = self.frames(batch, longest, sampling, seed, batch_keys)
            new = torch.cat([tokens for tokens, final in frames if final], dim=1)
            for row, ids in zip(rows, new.tolist(), strict=True):
                results[row] = self._cut(ids[: lengths[row]], sampling)
        return results

    def _cut(self, ids: list[int], sampling: Sampling) -> list[int]:
        eot = self.architecture.eot_id
        return ids[: ids.index(eot) + 1] if sampling.stop_at_eot and eot in ids else ids

    @torch.inference_mode()
    def frames(
        self,
        prompts: Sequence[Prompt],
        new_tokens: int,
        sampling: Sampling,
        seed: int,
        keys: Sequence[int],
    ) -> Iterator[Frame]:
        """One batch, until every row has `new_tokens` tokens or has stopped."""
        architecture, device = self.architecture, self.network.table.device
        autoregressive, canvas_len = architecture.autoregressive, architecture.diffusion.canvas_len
        if autoregressive and (sampling.sampler != "ancestral" or sampling.steps):
            raise UserError(
                "an autoregressive model draws one token at a time; leave sampler and steps unset"
            )
        # Prompts end together on a canvas boundary. An autoregressive input is one slot late.
        end = -(-max(map(len, prompts)) // canvas_len) * canvas_len
        padded = [[architecture.eot_id] * (end + autoregressive - len(p)) + [*p] for p in prompts]
        context = torch.tensor(padded, dtype=torch.long, device=device)
        shape = (sampling, len(prompts), end + new_tokens + -new_tokens % canvas_len)
        purpose = (*shape, self.network.table.data_ptr())  # Graphs hold the weights' addresses.
        passes, self._idle = self._idle.get(purpose), {}
        passes = passes or Passes(self.network, *shape)
        cache = passes.cache
        cache.reset([end - len(prompt) for prompt in prompts])
        while cache.start < end:
            stop = min((cache.start // cache.stride + 1) * cache.stride, end)
            tokens = context[:, cache.start : stop]
            passes.read(cache.open_prompt(tokens), tokens)
            cache.close(tokens)

        draws = partial(_draws, seed, torch.tensor(keys, device=device))
        source = (
            _tokens(passes, context[:, -1:], draws) if autoregressive else _canvases(passes, draws)
        )
        ended = torch.zeros(len(prompts), dtype=torch.bool, device=device)
        for tokens, final in source:
            yield Frame(tokens[:, :new_tokens], final)
            if final:
                new_tokens -= tokens.shape[1]
                ended |= (tokens == architecture.eot_id).any(1)
                if new_tokens <= 0 or (sampling.stop_at_eot and ended.all()):
                    break
        if device.type == "cuda":
            self._idle = {purpose: passes}


def _draws(seed: int, keys: Tensor, index: int, step: int, width: int) -> Tensor:
    """(DRAWS_PER_TOKEN, rows, width) for a step of the index-th canvas or token."""
    positions = torch.arange(DRAWS_PER_TOKEN * width, device=keys.device)
    draws = uniform(seed, step, f"sample {index}", keys, positions)
    return draws.unflatten(1, (DRAWS_PER_TOKEN, width)).transpose(0, 1)


def _canvases(passes: Passes, draws: partial[Tensor]) -> Iterator[Frame]:
    cache, width = passes.cache, passes.architecture.diffusion.canvas_len
    schedule = cache.like.new_tensor(passes.sampling.schedule(), dtype=torch.float64)
    for index in range(cache.length // width):
        view = cache.open(width)
        canvas, sc = noise_canvas(passes.process, draws(index, 0, width)[0]), None
        for number, step in enumerate(schedule, 1):
            arguments = view, canvas, sc, step, draws(index, number, width)
            canvas, sc = passes.graphs.run(passes.denoise, *arguments)
            yield Frame(canvas.tokens, False)
            if passes.sampling.stops_below and canvas.stopped.all():
                break
        yield Frame(canvas.answer, True)
        passes.graphs.run(passes.read, view, canvas.answer)
        cache.close(canvas.answer)


def _tokens(passes: Passes, last: Tensor, draws: partial[Tensor]) -> Iterator[Frame]:
    cache = passes.cache
    temperature = last.new_tensor(passes.sampling.temperatures[0], dtype=torch.float64)
    for index in range(cache.length):
        arguments = cache.open(1), last, temperature, draws(index, 0, 1)
        following = passes.graphs.run(passes.predict, *arguments)
        cache.close(last)
        yield Frame(last := following, True)
