"""Megatron's indexed data sets: PREFIX.bin holds the tokens end to end, PREFIX.idx their index."""

import fcntl
import hashlib
import logging
import re
import struct
from bisect import bisect_left
from pathlib import Path

import numpy as np

from megadiff.config.data import DataConfig
from megadiff.data.cache import cache_folder
from megadiff.data.holdout import MAX_VAL_TOKENS
from megadiff.data.manifest import Shard
from megadiff.data.sources import Source
from megadiff.data.storage import Folder, LocalFolder, file_version, is_url, open_folder
from megadiff.data.streams import ShardStream
from megadiff.data.tokenizer import Tokenizer
from megadiff.errors import UserError

log = logging.getLogger(__name__)
_SUFFIX = re.compile(r"\.(bin|idx)$")
_SAMPLES, _SAMPLE_TOKENS = 16, 2**16


def is_indexed(location: str) -> bool:
    """A .bin or .idx file; on disk also their bare prefix, as Megatron names it."""
    if is_url(location):
        return bool(_SUFFIX.search(location))
    path = Path(location).expanduser()
    return not path.is_dir() and (bool(_SUFFIX.search(location)) or Path(f"{path}.idx").exists())


def open_indexed(location: str, config: DataConfig, tokenizer: Tokenizer | None) -> Source:
    parent, slash, stem = _SUFFIX.sub("", location).rpartition("/")
    folder = open_folder(parent or slash or ".", config.retries)
    label, name = f"{folder.label}/{stem}", f"{stem}.bin"
    if tokenizer is None:
        raise UserError(
            f"{label} is a Megatron data set, which does not name its tokenizer; set "
            "data.tokenizer to the one that made it, as in data.tokenizer=gpt2"
        )
    try:
        size = folder.size(name)
        prefix = _local_index(folder, stem, config)
        dtype, tokens, cut = _read_index(prefix, label, config.indexed_val_fraction)
    except FileNotFoundError as error:
        raise UserError(f"{label} needs both its .bin and its .idx file ({error})") from None
    if size != tokens * dtype.itemsize:
        raise UserError(
            f"{label}.bin has {size:,} bytes, but its index lists {tokens * dtype.itemsize:,}; "
            "copy both files again"
        )

    def extent(start: int, stop: int) -> list[Shard]:
        count, offset = stop - start, start * dtype.itemsize
        fields = {"name": name, "tokens": count, "block_tokens": count, "offset": offset}
        return [Shard.model_construct(None, **fields, stride=0)] if count else []

    # The files hold no checksum, and may hold terabytes: spread samples stand for the content.
    whole = ShardStream(folder, extent(0, tokens), dtype)
    starts = np.linspace(0, max(0, tokens - _SAMPLE_TOKENS), _SAMPLES, dtype=np.int64)
    sample = np.concatenate([whole[at : at + _SAMPLE_TOKENS] for at in np.unique(starts).tolist()])
    _check_tokenizer(sample, tokenizer, label, config.mask_documents)
    digest = hashlib.sha256(f"{tokenizer.fingerprint} {tokens} {cut}".encode() + sample.tobytes())
    splits = extent(0, cut), extent(cut, tokens)
    return Source.of_shards(
        folder, label, digest.hexdigest()[:32], tokenizer, dtype, splits, config
    )


def _read_index(prefix: Path, label: str, val_fraction: float) -> tuple[np.dtype, int, int]:
    """The token type, the number of tokens, and the token at which validation starts."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    class Index(IndexedDataset):
        def __del__(self) -> None:
            """The inherited one prints a traceback after a failed open."""

    try:
        dataset = Index(str(prefix), mmap=False, fast_cache_load=True)
        dtype, pointers = np.dtype(dataset.index.dtype), dataset.index.sequence_pointers
        tokens = int(pointers[-1]) // dtype.itemsize + int(dataset.sequence_lengths[-1])
    except (AssertionError, ValueError, IndexError, struct.error) as error:
        raise UserError(f"{label}.idx is damaged or empty ({error}); copy it again") from None
    if dtype.kind not in "iu":
        raise UserError(f"{label} holds {dtype} values, not tokens; give a data set of token ids")
    cut = tokens - min(int(tokens * val_fraction), MAX_VAL_TOKENS)
    # Move on to the start of a document, if there is one.
    firsts = dataset.document_indices[:-1]
    document = bisect_left(firsts, cut * dtype.itemsize, key=pointers.__getitem__)
    if document < len(firsts):
        cut = int(pointers[firsts[document]]) // dtype.itemsize
    return dtype, tokens, cut


def _local_index(folder: Folder, stem: str, config: DataConfig) -> Path:
    """The prefix of the index on this machine: megatron-core maps it into memory."""
    if isinstance(folder, LocalFolder):
        return folder.path / stem
    version = f"{folder.label}/{stem} {file_version(folder.request(f'{stem}.idx', folder.fs.info))}"
    prefix = cache_folder(config) / hashlib.sha256(version.encode()).hexdigest()[:32]
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One download for all of a node's ranks.
        if not prefix.with_suffix(".idx").exists():
            draft = prefix.with_suffix(".draft")
            folder.request(f"{stem}.idx", lambda path: folder.fs.get_file(path, str(draft)))
            draft.replace(prefix.with_suffix(".idx"))
    return prefix


def _check_tokenizer(sample: np.ndarray, tokenizer: Tokenizer, label: str, masked: bool) -> None:
    if not len(sample):
        raise UserError(f"{label} holds no tokens; give another data set")
    if sample.max() >= tokenizer.vocab_size:
        raise UserError(
            f"{label} holds token {sample.max()}, but data.tokenizer has only "
            f"{tokenizer.vocab_size} tokens; set it to the tokenizer that made the data"
        )
    if sample[-1] != tokenizer.eot_id:
        problem = (
            f"{label} does not end with the end-of-text token of data.tokenizer: either another "
            "tokenizer made it, or it was made without Megatron's --append-eod"
        )
        if masked:
            raise UserError(f"{problem}; mend that, or set data.mask_documents=false")
        log.warning(problem)
