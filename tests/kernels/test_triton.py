"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for an H100."""

import os
import subprocess
import sys

import pytest
import torch

from megadiff.kernels import head
from tests.kernels.cases import assert_matches, in_two_parts, mask_of, whole

triton = pytest.importorskip("triton", reason="Triton is not installed")

from megadiff.kernels import triton_attention, triton_head  # noqa: E402


def interpret():
    backend = triton_attention.TritonAttention
    assert_matches(whole, backend, mask_of(256, 128), heads=(2, 1))
    options = "data.mask_documents=true model.sliding_window=140 model.sink_tokens=3"
    mask = mask_of(144, 72, options, ends=((5,), ()), two_streams=True)
    assert_matches(in_two_parts, backend, mask, heads=(2, 2))

    for real in (5000, 4097, 0):
        logits = 10 * torch.randn(3, 5120, generator=torch.Generator().manual_seed(real))
        logits[:, real:] = 1e30
        ours, expected = logits.clone(), logits.clone()
        torch.testing.assert_close(
            (*triton_head.exponentiate_(ours, real), ours),
            (*head.exponentiate_(expected, real), expected),
        )


def test_the_interpreter_gives_the_reference():
    pytest.importorskip("triton", minversion="3.7")  # Before it, loops fail under NumPy 2.4.
    # Triton reads the switch as it is imported.
    command = [sys.executable, "-c", "from tests.kernels.test_triton import *; interpret()"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def compile_for_h100(kernel, launch, **constants):
    types = dict.fromkeys(["Lse", "Centre", "tops", "totals"], "*fp32")
    types |= {"walks": "*i32", "bounds": "*i32", "logits": "*bf16"}
    types |= dict.fromkeys(constants, "constexpr")
    signature = {
        name: types.get(name, "*bf16" if name[0].isupper() else "i32") for name in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind[0] == "*" or name in ("n_q", "n_k", "columns")
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), launch)


@pytest.mark.parametrize("name", ["forward_kernel", "query_kernel", "key_kernel"])
def test_attention_compiles_to_hoppers_matrix_instructions(name):
    kernel, launch = getattr(triton_attention, name), triton_attention.LAUNCH
    binary = compile_for_h100(kernel, launch, HEADS=16, KV_HEADS=4, WIDTH=64)
    assert binary.asm["cubin"] and "wgmma" in binary.asm["ptx"] and "atom." not in binary.asm["ptx"]
    assert binary.metadata.shared < 99 * 1024  # The least that a card since Ampere has


def test_the_head_compiles_to_vector_loads():
    launch = {"num_warps": triton_head.WARPS}
    binary = compile_for_h100(triton_head.exponentiate_rows, launch, CHUNK=triton_head.CHUNK)
    assert binary.asm["cubin"] and "ld.global.v4" in binary.asm["ptx"]
