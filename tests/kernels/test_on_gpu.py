import pytest
import torch

from megadiff.errors import UserError
from megadiff.kernels import head
from megadiff.kernels.backends import attention_backend, head_kernel
from megadiff.kernels.check import random_heads
from tests.kernels.cases import SLOPES, assert_matches, in_two_parts, mask_of, whole
from tests.models import small_architecture

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
ON_GPU = {"device": CUDA, "dtype": torch.bfloat16}
OPTIONS = "data.mask_documents=true model.sliding_window=300 model.sink_tokens=4"


@pytest.fixture(params=["flex", "torch_flash", "flash_attn", "triton"])
def backend(request):
    try:
        return attention_backend(request.param, small_architecture("model.head_dim=64"), **ON_GPU)
    except UserError as error:
        pytest.skip(str(error))


def ragged_mask(ends=((5,), (150, 420))):
    return mask_of(800, 200, OPTIONS, ends, two_streams=True)


def test_aligned_canvases_match_the_reference_and_repeat_exactly(backend):
    mask = mask_of(2048, 256)
    runs = [assert_matches(whole, backend, mask, widths=(64, 64), **ON_GPU) for _ in range(3)]
    assert all(all(map(torch.equal, runs[0], run)) for run in runs)


def test_parts_of_a_ragged_mask_merge_to_the_reference(backend):
    assert_matches(in_two_parts, backend, ragged_mask(), widths=(64, 64), **ON_GPU)


def test_a_new_mask_neither_compiles_nor_waits(backend):
    first, second = ragged_mask(), ragged_mask(((300,), (9, 700)))
    tensors = [x.cuda() for x in random_heads(first, 2, (4, 2), (64, 64), torch.bfloat16)]
    in_two_parts(backend, first, CUDA, None, tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            results = in_two_parts(backend, second, CUDA, None, tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in results)


def test_flex_with_alibi_and_narrow_values():
    flex = attention_backend("auto", small_architecture("model.head_dim=64"), **ON_GPU)
    assert_matches(in_two_parts, flex, ragged_mask(), SLOPES, widths=(96, 64), **ON_GPU)


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_the_heads_kernels_match_the_eager_one(name):
    logits = 5 * torch.randn(1100, 50304, **ON_GPU)
    logits[:, 50257:] = 1e30
    ours, expected = logits.clone(), logits.clone()
    found = head_kernel(name, CUDA, compiles=True)(ours, 50257)
    torch.testing.assert_close(found, head.exponentiate_(expected, 50257), rtol=1e-4, atol=0)
    torch.testing.assert_close(ours, expected)
