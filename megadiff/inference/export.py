"""Writing a Hugging Face folder: whole and checked, or not at all."""

import copy
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers.processors import TemplateProcessing

from megadiff.checkpoint.durable import sync
from megadiff.config.sampling import Sampling
from megadiff.data.tokenizer import CONFIG_FILE, MODEL_FILE, Tokenizer
from megadiff.errors import UserError
from megadiff.inference.card import model_card
from megadiff.inference.export_check import check_logits
from megadiff.inference.llama import Layout, to_llama
from megadiff.inference.remote_code import ENTRY, flat_name, remote_code
from megadiff.inference.weights import (
    CONFIG,
    EXPORT_VERSION,
    INDEX,
    SINGLE_FILE,
    Weights,
    open_weights,
    read_json,
    stored_layout,
)
from megadiff.kernels.precision import DTYPES

EXPORT_DTYPES = DTYPES | {"fp16": torch.float16}
SHARD_BYTES = 2**30  # One shard is in memory at a time.
_OWN_CLASSES: dict[str, Any] = {
    "model_type": "megadiff",
    "architectures": ["MegadiffForCausalLM"],
    "auto_map": {
        "AutoConfig": f"{flat_name(ENTRY)}.MegadiffConfig",
        "AutoModelForCausalLM": f"{flat_name(ENTRY)}.MegadiffForCausalLM",
    },
}


def export(
    model: str | Path,
    out: str | Path,
    dtype: str | None = None,
    overwrite: bool = False,
    ema: bool = True,
) -> dict[str, Any]:
    """What `megadiff export --json` prints. `dtype` defaults to the one that training ran in."""
    source, out = open_weights(model, ema), Path(out).expanduser().resolve()
    trained_in = source.provenance.get("config", {}).get("precision", {}).get("dtype")
    dtype = dtype or trained_in or "fp32"
    if dtype not in EXPORT_DTYPES:
        raise UserError(f"dtype must be one of {', '.join(EXPORT_DTYPES)}, not {dtype!r}")
    _check_target(out, source.path, overwrite)
    stock = to_llama(source.architecture)
    config = stock or _OWN_CLASSES
    layout = stored_layout(source.architecture, config["model_type"])

    with _staged(out) as folder, ThreadPoolExecutor(2) as beside:
        verified = beside.submit(source.verify)
        try:
            _write_weights(source, layout, EXPORT_DTYPES[dtype], folder)
            _write_description(source, config, EXPORT_DTYPES[dtype], folder)
            synced = [beside.submit(sync, path) for path in (*folder.iterdir(), folder)]
            difference = check_logits(source, open_weights(folder), EXPORT_DTYPES[dtype])
        finally:
            verified.result()  # Damage explains any other failure.
        for future in synced:
            future.result()
    return {
        "path": str(out),
        "class": config["architectures"][0],
        "dtype": dtype,
        "parameters": sum(
            math.prod(shape) for parts in layout.values() for shape in parts.values()
        ),
        "step": source.provenance.get("step"),
        "ema": source.provenance.get("ema", False),
        "logit_difference": difference,
    }


def _check_target(out: Path, source: Path, overwrite: bool) -> None:
    if out.is_mount() or out == Path.cwd():
        raise UserError(f"{out} is in use as a folder and cannot be replaced; give one inside it")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    is_export = (out / CONFIG).is_file() and "megadiff" in read_json(out / CONFIG)
    # A folder inside it, such as .git, is not ours to delete.
    if not is_export or any(path.is_dir() for path in out.iterdir()):
        raise UserError(f"{out} holds something other than an export; give a new or empty folder")
    if out == source.resolve():
        raise UserError(f"{out} is the model being exported; give another folder")
    if not overwrite:
        raise UserError(f"{out} holds an export; give another folder, or --overwrite to replace it")


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A hidden folder that takes the place of `out` if all goes well."""
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.partial-", dir=out.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        if out.exists():
            out.rename(old)
        new.rename(out)
        sync(out.parent)
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        shutil.rmtree(scratch)


def _write_weights(source: Weights, layout: Layout, dtype: torch.dtype, folder: Path) -> None:
    shards: list[list[str]] = []
    room = total = 0
    for name, parts in layout.items():
        size = sum(map(math.prod, parts.values())) * dtype.itemsize
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room, total = room - size, total + size

    index: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        file, tensors = SINGLE_FILE if len(shards) == 1 else file, dict[str, torch.Tensor]()
        for name in names:
            rows = source.read(name).to(dtype).split([shape[0] for shape in layout[name].values()])
            tensors.update(zip(layout[name], rows, strict=True))
        try:
            save_file(tensors, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{file}: {error}") from None
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private.
        index |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": index})


def _write_description(
    source: Weights, classes: dict[str, Any], dtype: torch.dtype, folder: Path
) -> None:
    architecture, stock = source.architecture, classes is not _OWN_CLASSES
    ours = {
        "version": EXPORT_VERSION,
        "architecture": architecture.to_dict(),
        "provenance": source.provenance,
    }
    general = {"vocab_size": architecture.vocab_size, "dtype": str(dtype).removeprefix("torch.")}
    # Not the padding id here: a Llama would never train that row of its embedding.
    end = {"eos_token_id": architecture.eot_id}
    _write_json(folder / CONFIG, classes | general | end | {"megadiff": ours})
    # Left unset, transformers would keep only the 50 likeliest tokens.
    defaults = {"top_k": 0, "bos_token_id": architecture.eot_id} if stock else vars(Sampling())
    sampling = {"do_sample": True, "pad_token_id": architecture.eot_id, **end, **defaults}
    _write_json(folder / "generation_config.json", sampling)

    _write_tokenizer(source.tokenizer, stock, folder)
    texts = {"README.md": model_card(architecture, source.provenance, stock)}
    for name, text in (texts if stock else texts | remote_code()).items():
        (folder / name).write_text(text, encoding="utf-8")


def _write_tokenizer(tokenizer: Tokenizer, stock: bool, folder: Path) -> None:
    tokenizer.save(folder)
    extras = {
        "pad_token": tokenizer.eot,
        "padding_side": "left",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if stock:  # The model was trained to read end-of-text first. Our own class adds it itself.
        extras["bos_token"] = tokenizer.eot
        backend = copy.deepcopy(tokenizer.backend)
        backend.post_processor = TemplateProcessing(
            single=[tokenizer.eot, "$A"], special_tokens=[(tokenizer.eot, tokenizer.eot_id)]
        )
        backend.save(str(folder / MODEL_FILE), pretty=False)
    _write_json(folder / CONFIG_FILE, read_json(folder / CONFIG_FILE) | extras)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
