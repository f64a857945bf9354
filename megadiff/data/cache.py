"""A bounded cache on local disk for pages of remote data."""

import contextlib
import hashlib
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from megadiff.config.data import DataConfig
from megadiff.errors import UserError

PAGE_BYTES = 2**16
_DIGEST_BYTES = 32
_SLOT_BYTES = _DIGEST_BYTES + PAGE_BYTES


def cache_folder(config: DataConfig) -> Path:
    if config.cache_dir:
        folder = Path(config.cache_dir).expanduser()
    else:
        folder = Path(tempfile.gettempdir(), f"megadiff-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not config.cache_dir and folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user; set data.cache_dir")
    return folder


class PageCache:
    """One sparse file of slots, which all of a node's ranks share without a lock.

    A page has one possible slot, and replaces whatever was there: under a uniform shuffle no
    eviction rule does better. Its digest covers its name and content, so another page, a torn
    write and a flipped bit are all just misses.
    """

    def __init__(self, config: DataConfig) -> None:
        self._slots = max(1, int(config.cache_gb * 1e9) // _SLOT_BYTES)
        self._file = os.open(cache_folder(config) / "pages", os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self._file)
        if os.fstat(self._file).st_size > self._slots * _SLOT_BYTES:
            os.ftruncate(self._file, self._slots * _SLOT_BYTES)

    def get(self, stream: str, page: int, size: int, fetch: Callable[[], bytes]) -> bytes:
        first_slot = int.from_bytes(hashlib.sha256(stream.encode()).digest())
        position = (first_slot + page) % self._slots * _SLOT_BYTES
        name = f"{stream} {page} ".encode()
        stored = os.pread(self._file, _DIGEST_BYTES + size, position)
        content = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != hashlib.sha256(name + content).digest():
            content = fetch()
            with contextlib.suppress(OSError):  # A full disk costs speed, not the run.
                os.pwrite(self._file, hashlib.sha256(name + content).digest() + content, position)
        return content
