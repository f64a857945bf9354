"""The options that `generate`, `eval` and `export` share."""

import argparse
from typing import Any

from megadiff.cli.common import positive_int
from megadiff.config.sampling import SAMPLERS, Sampling

_SAMPLING = ("sampler", "steps", "temperature", "top_p", "entropy_bound", "stop_entropy")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint or an export")
    parser.add_argument(
        "--no-ema", dest="ema", action="store_false", help="not the checkpoint's averaged weights"
    )


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--dtype", choices=("bf16", "fp32"), help="default: bf16 on a GPU only")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling; each sampler has its own defaults").add_argument
    add("--sampler", choices=SAMPLERS, default=Sampling.sampler)
    add("--steps", type=positive_int, metavar="N", help="denoising steps for each canvas")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest tokens")
    add("--top-p", type=float, default=Sampling.top_p, metavar="P", help="nucleus sampling")
    add(
        "--entropy-bound",
        type=float,
        default=Sampling.entropy_bound,
        metavar="NATS",
        help="what entropy_bound accepts in one step",
    )
    add("--stop-entropy", type=float, metavar="NATS", help="end a canvas below this mean entropy")
    add("--int8-cache", action="store_true", help="keep the KV cache in 8 bits")


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Sampling`, checked before any model is loaded."""
    options = {name: getattr(args, name) for name in (*_SAMPLING, "int8_cache")}
    Sampling(**options)
    return options
