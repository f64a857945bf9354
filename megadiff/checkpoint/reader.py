"""Reading a checkpoint, in any slices, whatever layout wrote it."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Self

from safetensors import SafetensorError, safe_open

from megadiff.checkpoint.manifest import (
    MANIFEST,
    DamagedCheckpoint,
    FileRecord,
    Manifest,
    list_checkpoints,
    piece_key,
    sha256_of,
)
from megadiff.config.architecture import Architecture
from megadiff.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


class Checkpoint:
    """Opening reads only the manifest. Call `verify` before trusting what `read` returns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = manifest = Manifest.read(path)
        self.step, self.config, self.progress = manifest.step, manifest.config, manifest.progress
        self.architecture = Architecture.from_dict(manifest.architecture)
        self.kinds = tuple(manifest.shapes)
        self._spans = defaultdict(list)
        for record in manifest.files:
            for name, dim, start, stop in record.pieces:
                self._spans[record.kind, name].append((record.name, dim, start, stop))

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """A checkpoint folder, or the newest checkpoint of a run folder."""
        path = Path(path)
        if (path / MANIFEST).is_file() or (path / "model-00000.safetensors").is_file():
            return cls(path)
        if found := list_checkpoints(path):
            return cls(found[max(found)])
        raise UserError(
            f"no checkpoint in {path}; give a run folder that has saved one, "
            "or a folder inside its checkpoints/"
        )

    def shapes(self, kind: str) -> dict[str, tuple[int, ...]]:
        return {name: tuple(shape) for name, shape in self._manifest.shapes[kind].items()}

    def read(
        self, kind: str, name: str, dim: int = 0, start: int = 0, stop: int | None = None
    ) -> "Tensor":
        """A copy of one tensor from `start` to `stop` along `dim`. Only those bytes are read."""
        shape = self._manifest.shapes[kind][name]
        if not shape:
            return self._map(self._spans[kind, name][0][0], name).clone()
        wanted = [range(size) for size in shape]
        wanted[dim] = wanted[dim][start:stop]
        result = None
        for file, cut, first, last in self._spans[kind, name]:
            low, high = max(first, wanted[cut].start), min(last, wanted[cut].stop)
            if low < high:
                index = [slice(span.start, span.stop) for span in wanted]
                index[cut] = slice(low - first, high - first)
                part = self._map(file, piece_key(name, first))[tuple(index)]
                if result is None:
                    result = part.new_empty([len(span) for span in wanted])
                result.narrow(cut, low - wanted[cut].start, high - low).copy_(part)
        if result is None:
            file, _, first, _ = self._spans[kind, name][0]
            return self._map(file, piece_key(name, first)).new_empty(list(map(len, wanted)))
        return result

    def verify(self, kinds: Collection[str] | None = None, *, part: int = 0, of: int = 1) -> None:
        """Check the tokenizer's files and those of `kinds`. Ranks take a `part` each."""
        records = self._manifest.files
        if kinds is not None:
            records = [record for record in records if record.kind in (None, *kinds)]
        for record in records[part::of]:
            self._verify(record)

    def _verify(self, record: FileRecord) -> None:
        file = self.path / record.name
        try:
            size = file.stat().st_size
        except FileNotFoundError:
            raise DamagedCheckpoint(file, "is missing") from None
        if size != record.size:
            raise DamagedCheckpoint(file, f"has {size:,} bytes instead of {record.size:,}")
        if sha256_of(file) != record.sha256:
            raise DamagedCheckpoint(file, "does not match its checksum")

    def _map(self, file: str, key: str) -> "Tensor":
        """A view of the mapped file, whose pages are let go with the view."""
        try:
            with safe_open(self.path / file, "pt") as tensors:
                return tensors.get_tensor(key)
        except (SafetensorError, FileNotFoundError) as error:
            raise DamagedCheckpoint(self.path / file, f"cannot be read ({error})") from None
