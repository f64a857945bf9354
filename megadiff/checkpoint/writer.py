"""Writing a checkpoint: each rank fills a staging folder, and one rename makes it real."""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megadiff.checkpoint.durable import staging_path, sync
from megadiff.checkpoint.manifest import (
    KEEP,
    MANIFEST,
    FileRecord,
    Manifest,
    Piece,
    piece_key,
    sha256_of,
)
from megadiff.config.architecture import Architecture


class SavesFiles(Protocol):
    def save(self, folder: Path, /) -> object: ...


class Share(NamedTuple):
    """What one rank wrote."""

    files: list[FileRecord]
    shapes: dict[str, dict[str, list[int]]]


def write_share(path: Path, rank: int, pieces: Iterable[Piece]) -> Share:
    """Put one rank's pieces in the staging folder of the checkpoint `path`, a file a kind."""
    staging = staging_path(path)
    staging.mkdir(parents=True, exist_ok=True)
    by_kind = defaultdict(list)
    for piece in pieces:
        by_kind[piece.kind].append(piece)
    share = Share([], {})
    for kind, members in by_kind.items():
        file = staging / f"{kind}-{rank:05d}.safetensors"
        try:
            save_file({piece_key(piece.name, piece.start): piece.tensor for piece in members}, file)
        except SafetensorError as error:
            raise OSError(f"{file.name}: {error}") from None
        # safetensors makes its files private; colleagues must be able to read ours.
        file.chmod(staging.stat().st_mode & 0o666)
        share.files.append(_record(file, kind, members))
        share.shapes[kind] = {piece.name: list(piece.shape) for piece in members}
    return share


def commit(
    path: Path,
    shares: Sequence[Share],
    architecture: Architecture,
    tokenizer: SavesFiles | None,
    *,
    step: int,
    config: dict[str, Any],
    progress: dict[str, Any],
) -> None:
    """Once every rank has written its share, turn the staging folder into the checkpoint."""
    staging = staging_path(path)
    files = [record for share in shares for record in share.files]
    shapes: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for share in shares:
        for kind, named in share.shapes.items():
            shapes[kind] |= named
    _check_tiling(files, shapes)
    if tokenizer is not None:
        tokenizer.save(staging)
    others = [p for p in staging.iterdir() if p.suffix != ".safetensors" and p.name != KEEP]
    files += map(_record, sorted(others))
    manifest = Manifest(step, architecture.to_dict(), config, progress, shapes, files)
    (staging / MANIFEST).write_text(manifest.dumps(), encoding="utf-8")
    sync(staging / MANIFEST)
    sync(staging)
    staging.rename(path)
    sync(path.parent)


def write_weights(
    path: Path,
    weights: Mapping[str, Tensor],
    architecture: Architecture,
    tokenizer: SavesFiles | None = None,
    *,
    ema: Mapping[str, Tensor] | None = None,
    step: int = 0,
    config: dict[str, Any] | None = None,
    progress: dict[str, Any] | None = None,
) -> Path:
    """Write a plain model's state dict as a checkpoint, from one process."""
    pieces = [
        Piece(kind, name, tuple(tensor.shape), 0, 0, tensor.detach().cpu().contiguous())
        for kind, tensors in {"model": weights, "ema": ema or {}}.items()
        for name, tensor in tensors.items()
    ]
    shutil.rmtree(staging_path(path), ignore_errors=True)
    shares = [write_share(path, 0, pieces)]
    commit(
        path,
        shares,
        architecture,
        tokenizer,
        step=step,
        config=config or {},
        progress=progress or {},
    )
    return path


def _record(file: Path, kind: str | None = None, pieces: Sequence[Piece] = ()) -> FileRecord:
    sync(file)
    spans = [
        (p.name, p.dim, p.start, p.start + (p.tensor.shape[p.dim] if p.shape else 1))
        for p in pieces
    ]
    return FileRecord(file.name, file.stat().st_size, sha256_of(file), kind, spans)


def _check_tiling(files: list[FileRecord], shapes: dict[str, dict[str, list[int]]]) -> None:
    """A gap or an overlap would load as wrong numbers, weeks later."""
    spans = defaultdict(list)
    for record in files:
        for name, *span in record.pieces:
            spans[record.kind or "", name].append(span)
    for (kind, name), found in spans.items():
        dims, starts, stops = zip(*sorted(found), strict=True)
        length = math.prod(shapes[kind][name][dims[0] : dims[0] + 1])
        if len(set(dims)) > 1 or (*starts, length) != (0, *stops):
            raise ValueError(f"the pieces of {kind} {name} do not tile it: {sorted(found)}")
