"""One denoising step of each sampler, as a pure function of tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from megadiff.config.sampling import Sampling
from megadiff.diffusion.process import Process
from megadiff.diffusion.sampling_draws import draw, nucleus, tempered

DRAWS_PER_TOKEN = 4  # Two for x0, one for the reverse step's choice, one for fresh noise


class Canvas(NamedTuple):
    """A canvas between steps. Its tensors are (rows, canvas_len), but `stopped` is (rows, 1)."""

    tokens: Tensor  # x_t
    answer: Tensor  # The result, should this step be the last
    stopped: Tensor
    # What the commit rule remembers.
    frozen: Tensor
    best: Tensor
    confidence: Tensor


def noise_canvas(process: Process, draws: Tensor) -> Canvas:
    tokens = process.noise(draws)
    never = torch.zeros_like(tokens, dtype=torch.bool)
    # No first step matches this argmax or reaches this confidence, so none freezes a token.
    best, confidence = torch.full_like(tokens, -1), torch.full_like(tokens, 2, dtype=torch.float32)
    return Canvas(tokens, tokens, never[:, :1], never, best, confidence)


def denoise(
    process: Process,
    sampling: Sampling,
    canvas: Canvas,
    logits: Tensor,
    step: Tensor,
    draws: Tensor,
) -> tuple[Canvas, Tensor]:
    """The canvas after a `step` of `Sampling.schedule`, and the posterior, untempered."""
    (t, s, temperature), xt = step, canvas.tokens
    posterior = p = logits.softmax(-1)
    if sampling.temperatures != (1, 1):
        p = tempered(logits, temperature)
    # Under mask noise a revealed token is certain, and the network is not trained on it.
    known = xt != process.mask_id if process.masks else torch.zeros_like(canvas.frozen)
    x0 = torch.where(known, xt, draw(nucleus(p, sampling.top_p), draws[:2]))

    def entropy(p: Tensor) -> Tensor:
        return -(p * p.clamp_min(1e-30).log()).sum(-1).masked_fill(known, 0)

    if sampling.sampler == "ancestral":
        after = canvas._replace(tokens=process.reverse(xt, x0, t, s, *draws[2:]), answer=x0)
    elif sampling.sampler == "commit":
        after = _commit(canvas, posterior, x0, process.noise(draws[3]))
    else:
        accepted = within_bound(entropy(p), sampling.entropy_bound)
        after = canvas._replace(
            tokens=torch.where(accepted, x0, process.noise(draws[3])),
            answer=torch.where(known, xt, p.argmax(-1)),
        )
    if sampling.stops_below:
        certain = entropy(posterior).mean(-1, keepdim=True) < sampling.stops_below
        answer = torch.where(canvas.stopped, canvas.answer, after.answer)
        after = after._replace(answer=answer, stopped=canvas.stopped | certain)
    return after, posterior


def _commit(canvas: Canvas, posterior: Tensor, x0: Tensor, noise: Tensor) -> Canvas:
    confidence, best = posterior.max(-1)
    frozen = canvas.frozen | (best == canvas.best) | (confidence >= canvas.confidence)
    answer = torch.where(canvas.frozen, canvas.tokens, x0)
    tokens = torch.where(frozen, answer, noise)
    return Canvas(tokens, answer, canvas.stopped, frozen, best, confidence.float())


def within_bound(entropy: Tensor, bound: float) -> Tensor:
    """The most lowest-entropy positions whose entropies, less the largest, sum to `bound`."""
    # Positions can tie, as in a canvas of masks. Rounding error must not be what orders them.
    order = entropy.half().argsort(stable=True)
    ordered = entropy.gather(-1, order)
    accepted = ordered.cumsum(-1) - ordered <= bound
    return accepted.scatter(-1, order, accepted)
