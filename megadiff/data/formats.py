"""The input formats: from a stream of bytes to records, or to what is wrong with them."""

import codecs
import io
import json
import tarfile
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import IO, Any, Self

MAX_RECORD_BYTES = 2**26
_CHUNK = 2**20
_TOO_BIG = f"is over the limit of {MAX_RECORD_BYTES >> 20} MiB; split it, or save it as a .txt file"
# Bytes that do not decode become NUL, which text files do not hold either, so that one search
# finds the line of both.
codecs.register_error("megadiff", lambda error: ("\0", error.end))


class BadRecord(Exception):
    """What is wrong and the mend, worded to follow the name of a place."""


Record = dict[str, Any]
Records = Iterator[tuple[str, Record | BadRecord]]  # Each with its place in the file.


def text_chunks(stream: IO[bytes], encoding: str) -> Iterator[str]:
    """The text with no byte-order mark, and with every line end as a newline."""
    text, line = _decode(stream, encoding), 1
    chunk = text.read(_CHUNK).removeprefix("\ufeff")
    while chunk:
        if (bad := chunk.find("\0")) >= 0:
            line += chunk.count("\n", 0, bad)
            raise BadRecord(f"line {line} {_undecodable(encoding)}")
        yield chunk
        line += chunk.count("\n")
        chunk = text.read(_CHUNK)


def json_lines(stream: IO[bytes], fields: Sequence[str], encoding: str) -> Records:
    text = _decode(stream, encoding)
    for number in count(1):
        if not (line := text.readline(MAX_RECORD_BYTES + 1)):
            return
        if len(line) > MAX_RECORD_BYTES:
            yield f"line {number}", BadRecord(_TOO_BIG)
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
        elif line := line.lstrip("\ufeff").strip():  # Joined files have a mark at each seam.
            yield f"line {number}", _parse_json(line, encoding)


def parquet(stream: IO[bytes], fields: Sequence[str], encoding: str) -> Records:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(stream, buffer_size=_CHUNK, pre_buffer=False)
    if absent := [field for field in fields if field not in file.schema_arrow.names]:
        raise missing_field(absent[0], file.schema_arrow.names)
    end = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        rows, end = count(end + 1), end + group.num_rows
        columns = map(group.column, range(group.num_columns))
        size = sum(col.total_uncompressed_size for col in columns if col.path_in_schema in fields)
        if size > MAX_RECORD_BYTES * max(1, group.num_rows):  # Known without unpacking it.
            yield from ((f"row {next(rows)}", BadRecord(_TOO_BIG)) for _ in range(group.num_rows))
            continue
        batch_size = min(256, 1 + 4 * _CHUNK * group.num_rows // max(1, size))
        for batch in file.iter_batches(batch_size, [index], list(fields), use_threads=False):
            for values in zip(*(_values(batch.column(field)) for field in fields), strict=True):
                yield f"row {next(rows)}", _decode_row(fields, values, encoding)


def webdataset(stream: IO[bytes], fields: Sequence[str], encoding: str) -> Records:
    """Files that share a name up to its first dot are a sample. A field is the file with that
    extension (`txt` for text), or else a key of the sample's .json file."""
    extensions = {end: field for field in fields for end in (field.lower(), f"{field.lower()}.txt")}
    extensions |= {"txt": "text"} if "text" in fields else {}
    key, seen, record, problem = "", set[str](), Record(), None
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            folder, slash, name = member.name.rpartition("/")
            stem, _, extension = name.partition(".")
            if member.isdir() or not stem:  # Hidden files, as macOS adds them.
                continue
            if (extension := extension.lower()) in seen or folder + slash + stem != key:
                if seen:
                    yield f"sample {key}", problem or record
                key, seen, record, problem = folder + slash + stem, set(), {}, None
            seen.add(extension)
            try:
                if extension in extensions:
                    record[extensions[extension]] = _member_text(tar, member, encoding)
                elif extension == "json" and not all(field in record for field in fields):
                    parsed = _parse_json(_member_text(tar, member, encoding), encoding)
                    record = (parsed if isinstance(parsed, dict) else {"json": None}) | record
                else:
                    record.setdefault(extension, None)  # To be listed if a field is missing.
            except BadRecord as error:
                problem = error
    if seen:
        yield f"sample {key}", problem or record


RECORD_FORMATS: dict[str, Callable[[IO[bytes], Sequence[str], str], Records]] = {
    "JSON Lines": json_lines,
    "Parquet": parquet,
    "WebDataset": webdataset,
}


def field_text(record: Record, field: str) -> str:
    """The field's text, which is sure to encode as UTF-8. A null is an empty text."""
    if field not in record:
        raise missing_field(field, list(record))
    text = "" if record[field] is None else record[field]
    if not isinstance(text, str):
        raise BadRecord(
            f"has a value of type {type(text).__name__} in {field!r}, not text; name another field"
        )
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"has half a surrogate pair, {text[error.start]!r}, in {field!r}; mend or remove it"
        ) from None
    if size > MAX_RECORD_BYTES:
        raise BadRecord(_TOO_BIG)
    return text


def missing_field(field: str, present: Sequence[str]) -> BadRecord:
    return BadRecord(
        f"has no field {field!r}, only {str(list(present))[1:-1][:300] or 'an empty record'}; name "
        "the right one with --text-field, or with --prompt-field and --completion-field"
    )


def _decode(stream: IO[bytes], encoding: str) -> IO[str]:
    return io.TextIOWrapper(stream, encoding, errors="megadiff")


def _undecodable(encoding: str) -> str:
    return (
        f"is not {encoding} text, or holds a NUL; name the file's encoding, as in "
        "--encoding cp1252 or --encoding utf-16, or convert the file"
    )


def _parse_json(line: str, encoding: str) -> Record | BadRecord:
    if "\0" in line:
        return BadRecord(_undecodable(encoding))
    mend = "write one whole JSON object on each line"
    try:
        record = _JSON.decode(line)
    except json.JSONDecodeError as error:
        return BadRecord(f"is not valid JSON ({error.msg}: column {error.colno}); {mend}")
    except (ValueError, RecursionError) as error:
        return BadRecord(f"is not valid JSON ({error}); {mend}")
    return record if isinstance(record, dict) else BadRecord(f"is not a JSON object; {mend}")


_JSON = json.JSONDecoder(strict=False)  # A raw tab in a string can only mean a tab.


def _values(column: Any) -> list[Any]:
    """Strings come as bytes, since Parquet does not promise that they are valid."""
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_string(column.type):
        column = column.view(pa.binary())
    elif pa.types.is_large_string(column.type):
        column = column.view(pa.large_binary())
    return column.to_pylist()


def _decode_row(fields: Sequence[str], values: Sequence[Any], encoding: str) -> Record | BadRecord:
    try:
        texts = [value.decode() if isinstance(value, bytes) else value for value in values]
    except UnicodeDecodeError:
        return BadRecord("is not UTF-8, as text in Parquet must be; mend or remove it")
    return dict(zip(fields, texts, strict=True))


def _member_text(tar: tarfile.TarFile, member: tarfile.TarInfo, encoding: str) -> str:
    if member.size > MAX_RECORD_BYTES:
        raise BadRecord(_TOO_BIG)
    if not member.isfile() or (file := tar.extractfile(member)) is None:
        raise BadRecord("is a link, not a file; make the tar with --dereference")
    return "".join(text_chunks(io.BytesIO(file.read()), encoding))


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a missing or broken header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {tar.offset}") from None
