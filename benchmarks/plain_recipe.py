"""The baseline: the same model and objective, trained the straightforward way.

On half of the micro-steps a pass without gradients gives sc, and a second one the loss. The head
works on fp32 chunks of the vocabulary. Weights are fp32 under bf16 autocast, with fused AdamW.
CUDA gets FlexAttention and compiled blocks, and a CPU masked SDPA.

It is favoured where there is a choice: it has megadiff's fused projections, keeps its logits for
the backward pass instead of recomputing them, loads no data, and runs in fp32 on a CPU that would
only emulate bf16.
"""

from itertools import count

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.timing import DEVICE, DTYPE, ON_GPU
from megadiff.model.initial_weights import initial_network
from megadiff.model.network import SelfConditioning

CHUNK = 8192


def log_partition(hidden, table):
    parts = [F.linear(hidden, rows).float().logsumexp(-1) for rows in table.split(CHUNK)]
    return torch.stack(parts).logsumexp(0)


def chunked_loss(hidden, table, targets):
    picked = (hidden.float() * F.embedding(targets, table)).sum(-1)
    return (log_partition(hidden, table) - picked).mean()


def chunked_expected_embedding(hidden, table):
    lse, mean = log_partition(hidden, table)[:, None], torch.zeros_like(hidden, dtype=torch.float32)
    for rows in table.split(CHUNK):
        mean += (F.linear(hidden, rows).float() - lse).exp() @ rows
    return mean


def canvas_attention(length, canvas):
    def sees(row, head, query, key):
        return key // canvas <= query // canvas

    slots = torch.arange(length)
    if ON_GPU:
        kernel, mask = flex_attention, create_block_mask(sees, None, None, length, length, DEVICE)
    else:
        kernel, mask = F.scaled_dot_product_attention, sees(0, 0, slots[:, None], slots)
    options = {"block_mask" if ON_GPU else "attn_mask": mask, "enable_gqa": True}
    return lambda *qkv: kernel(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)


def plain_loss(network, attend, clean, noisy, time, conditioned):
    positions = torch.arange(clean.shape[1], device=DEVICE)[None]
    inputs, sc = (noisy, time, positions, [attend] * len(network.blocks)), None
    if conditioned:
        with torch.no_grad():
            sc = SelfConditioning(chunked_expected_embedding(network(*inputs), network.table))
    return chunked_loss(network(*inputs, sc), network.table, clean.flatten())


def trainer(config):
    """A function that takes one optimizer step and returns its loss."""
    vocabulary, length, diffusion = config.model.vocab_size, config.model.seq_len, config.diffusion
    network = initial_network(config.architecture(vocabulary, 0)).to(DEVICE)
    for block in network.blocks if ON_GPU else []:
        block.compile(dynamic=False, fullgraph=True)
    optimizer = torch.optim.AdamW(network.parameters(), config.optimizer.lr, fused=True)
    attend, micro_steps = canvas_attention(length, diffusion.canvas_len), count()
    rows = min(config.train.micro_batch_size, config.train.global_batch_size)
    parts = config.train.global_batch_size // rows

    def step():
        for _ in range(parts):
            clean, noise = torch.randint(vocabulary, (2, rows, length), device=DEVICE)
            shape = rows, length // diffusion.canvas_len
            time = torch.randint(1, diffusion.steps + 1, shape, device=DEVICE) / diffusion.steps
            alpha = (
                torch.cos(torch.pi / 2 * time).square().repeat_interleave(diffusion.canvas_len, 1)
            )
            noisy = torch.where(torch.rand_like(alpha) < alpha, clean, noise)
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=torch.bfloat16 == DTYPE):
                loss = plain_loss(network, attend, clean, noisy, time, next(micro_steps) % 2)
            (loss / parts).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), config.optimizer.clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
