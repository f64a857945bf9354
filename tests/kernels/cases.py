"""Masks that span several GPU blocks, and how an attention back end is held to the reference."""

import random

import torch

from megadiff.kernels.attention import merge_
from megadiff.kernels.check import random_heads, require_close, with_gradients
from megadiff.kernels.mask import Row, canvas_mask
from megadiff.kernels.plain_attention import plain_attention
from tests.kernels.drawn import draw_mask_setting
from tests.models import small_architecture

CPU = torch.device("cpu")
SLOPES = 2.0 ** -torch.arange(3, 7)


def drawn_mask(seed, canvas_lens=(24, 72, 128)):
    architecture, rows, two_streams = draw_mask_setting(random.Random(seed), canvas_lens)
    model = architecture.model
    return canvas_mask(architecture, rows, range(model.seq_len), model.sliding_window, two_streams)


def mask_of(length, canvas, options="", ends=((),), two_streams=False):
    options += f" model.seq_len={length} diffusion.canvas_len={canvas}"
    architecture, rows = small_architecture(options), [Row(0, length, row) for row in ends]
    window = architecture.model.sliding_window
    return canvas_mask(architecture, rows, range(length), window, two_streams)


def whole(backend, mask, device, slopes, tensors):
    return with_gradients(backend(mask, device, slopes), tensors)


def in_two_parts(backend, mask, device, slopes, tensors):
    """As a ring does it: each half of the keys alone, so that some queries see nothing."""
    (q, k, v, grad), half = tensors, mask.n_keys // 2
    parts = [
        (backend(mask.select([range(mask.n_queries)], [keys]), device, slopes), kv)
        for keys in (range(half, mask.n_keys), range(half))
        for kv in [(k[:, keys.start : keys.stop], v[:, keys.start : keys.stop])]
    ]
    (out, lse), other = (part.forward(q, *kv) for part, kv in parts)
    merge_(out, lse, *other)
    dq, dk, dv = zip(*(part.backward(grad, q, *kv, out, lse) for part, kv in parts), strict=True)
    return [out, sum(dq), torch.cat(dk[::-1], 1), torch.cat(dv[::-1], 1)]


def assert_matches(
    run, backend, mask, slopes=None, widths=(16, 16), device=CPU, dtype=torch.float32, heads=(4, 2)
):
    tensors = random_heads(mask, 2, heads, widths, dtype)
    found = run(backend, mask, device, slopes, [x.to(device) for x in tensors])
    expected = whole(plain_attention, mask, CPU, slopes, [x.double() for x in tensors])
    require_close(backend.__name__, found, expected, 1e-5 if dtype == torch.float32 else 0.01)
    return found
