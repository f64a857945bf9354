"""Writes that survive a crash whole, or not at all."""

import os
from pathlib import Path


def staging_path(path: Path) -> Path:
    """Where `path` lies while it is incomplete."""
    return path.with_name(f".{path.name}.partial")


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    draft = staging_path(path)
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    draft.replace(path)
    sync(path.parent)
