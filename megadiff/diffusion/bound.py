"""The likelihood bound of the N-step sampler without self-conditioning, in nats per token.

Each canvas is given clean context and one of the N steps, stratified over its row. For an
autoregressive model the same calls give the exact negative log-likelihood.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megadiff.diffusion.batch import Targets, mean_by_noise_level, noised, sum_by_noise_level
from megadiff.diffusion.keyed import stratified
from megadiff.diffusion.packing import Example, pack
from megadiff.diffusion.placement import Placement
from megadiff.diffusion.process import Process
from megadiff.model.network import Network

DEFAULT_STEPS = 128


class Sums(NamedTuple):
    """Sums over the tokens that one rank computed; the ranks of a row add theirs."""

    nats: Tensor  # For each example
    loss_by_level: Tensor


class Score(NamedTuple):
    nll_bound: float
    nll_bound_stderr: float
    loss_by_noise_level: dict[str, float]


@torch.no_grad()
def bound_sums(
    network: Network,
    placement: Placement,
    examples: Sequence[Example],
    samples: Sequence[int],
    length: int,
    steps: int = DEFAULT_STEPS,
    seed: int = 0,
    draws: Tensor | None = None,
) -> Sums:
    """One unbiased estimate of each example's bound, with noise keyed by its entry in `samples`.

    `draws`, uniform and (examples, canvases), choose the steps if the caller stratifies them.
    """
    architecture = placement.architecture
    packed = pack(architecture, examples, length)
    if draws is None:
        used = packed.scored.unflatten(1, (-1, architecture.diffusion.canvas_len)).any(-1)
        draws = torch.zeros(used.shape, dtype=torch.float64)
        for row, chosen, sample in zip(draws, used, samples, strict=True):
            row[chosen] = stratified(seed, 0, "bound", [sample], int(chosen.sum()))[0]
    batch = noised(
        architecture,
        packed,
        ((draws * steps).floor() + 1) / steps,
        (seed, 0, samples),  # Training's steps start at 1.
        not architecture.autoregressive,
        placement.slots(length),
    )
    inputs, targets = placement.to_device(batch)
    hidden = placement.hidden(network, inputs)[targets.place]
    nats, nll = _terms(placement, hidden, network.table, targets, steps)
    # On the host, where a sum by index is deterministic.
    totals = torch.zeros(len(examples), dtype=torch.float64)
    totals.index_add_(0, batch.targets.row, nats.cpu())
    return Sums(totals, sum_by_noise_level(nll, targets.time).cpu())


def mean_and_stderr(nats: Tensor, tokens: Tensor) -> tuple[float, float]:
    """Per token, over independent estimates of `tokens` tokens each."""
    mean = float(nats.sum() / tokens.sum())
    spread = float((nats - mean * tokens).square().sum()) * len(nats) / max(len(nats) - 1, 1)
    return mean, math.sqrt(spread) / float(tokens.sum())


def score(nats: Tensor, tokens: Tensor, loss_by_level: Tensor) -> Score:
    return Score(*mean_and_stderr(nats, tokens), mean_by_noise_level(loss_by_level))


def _terms(
    placement: Placement, hidden: Tensor, table: Tensor, targets: Targets, steps: int
) -> tuple[Tensor, Tensor]:
    """Each token's estimate of its bound, and its cross-entropy."""
    architecture, head = placement.architecture, placement.head
    process, t = Process(architecture), targets.time
    s = ((t * steps).round() - 1) / steps
    alpha_t, alpha_s = process.alpha(t), process.alpha(s)
    needs_sum = not (architecture.autoregressive or process.masks)

    asked = torch.stack([targets.clean, targets.noisy], dim=1)
    log_p, log_sum = t.new_empty(asked.shape), torch.zeros_like(t)
    for tokens, exps, scale, picked in head.chunks(hidden, table, asked):
        log_p[tokens] = picked
        if needs_sum:
            gain = _gain(log_p[tokens, 1], alpha_t[tokens], alpha_s[tokens], process.vocab_size)
            factor = (gain * scale)[:, None].to(scale.dtype)
            log_sum[tokens] = exps.to(scale.dtype).mul_(factor).log1p_().sum(-1)
    nll = -log_p[:, 0]
    if architecture.autoregressive:
        return nll, nll
    if process.masks:
        return steps * process.reveal_probability(t, s) * nll, nll
    same, log_sum = targets.clean == targets.noisy, head.sum_over_shards(log_sum)
    return steps * uniform_kl(log_p, log_sum, same, alpha_t, alpha_s, process.vocab_size), nll


# With Z_k = q(x_t | k), w_k = p_k / Z_k and W = Σ w, the model's reverse step is
#     m(j) = q(x_t | j) (α_s w_j + (1 - α_s) W / V),
# and the true one is the same with p = onehot(x0). Z_k has one value at k = x_t and another
# elsewhere, so the only sum over the vocabulary is Σ log(1 + gain × p_j).


def _normalisers(log_p_xt: Tensor, alpha_t: Tensor, vocab_size: int) -> tuple[Tensor, ...]:
    """Z at x_t, Z elsewhere, and W."""
    elsewhere = (1 - alpha_t) / vocab_size
    at_xt = alpha_t + elsewhere
    log_p_xt = log_p_xt.clamp_max(0)
    return at_xt, elsewhere, log_p_xt.exp() / at_xt - log_p_xt.expm1() / elsewhere


def _gain(log_p_xt: Tensor, alpha_t: Tensor, alpha_s: Tensor, vocab_size: int) -> Tensor:
    _, elsewhere, total = _normalisers(log_p_xt, alpha_t, vocab_size)
    gain = alpha_s * vocab_size / ((1 - alpha_s) * total * elsewhere)
    return gain.masked_fill(alpha_s == 1, 0)


def uniform_kl(
    log_p: Tensor, log_sum: Tensor, same: Tensor, alpha_t: Tensor, alpha_s: Tensor, vocab_size: int
) -> Tensor:
    """KL(true step ‖ model's step) from log p of (x0, x_t) and Σ log(1 + gain × p_j)."""
    z_xt, z_elsewhere, total = _normalisers(log_p[:, 1], alpha_t, vocab_size)
    z_x0 = torch.where(same, z_xt, z_elsewhere)
    kept, floor = alpha_t / alpha_s, (1 - alpha_s) / vocab_size
    moved = (1 - kept) / vocab_size

    def term(step: Tensor, prior: Tensor, log_w: Tensor) -> Tensor:
        """One j's share of the KL, where step = q(x_t | j) and prior = q(j | x0)."""
        true, model = prior / z_x0, torch.logaddexp(alpha_s.log() + log_w, (floor * total).log())
        return torch.where(true > 0, step * true * (true.log() - model), 0)

    at_xt = term(kept + moved, alpha_s * same + floor, log_p[:, 1] - z_xt.log())
    at_x0 = term(moved, alpha_s + floor, log_p[:, 0] - z_x0.log()) * ~same
    gain = _gain(log_p[:, 1], alpha_t, alpha_s, vocab_size)
    counted = (gain[:, None] * log_p.exp()).log1p()
    log_sum = log_sum - counted[:, 1] - counted[:, 0] * ~same
    others = vocab_size - 2 + same.long()
    return at_xt + at_x0 + moved * floor / z_x0 * (-others * (z_x0 * total).log() - log_sum)
