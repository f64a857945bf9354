"""A Hugging Face tokenizer together with its end-of-text token."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import decoders, models, pre_tokenizers, trainers

from megadiff.errors import UserError

MODEL_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
EOT = "<|endoftext|>"
_USUAL_EOTS = (EOT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_CHOICES = "give gpt2, bytes, bpe:N, a hub name, a tokenizer.json or a folder that holds one"
# Part of every stored fingerprint: never change it.
_PROBE = (
    "The  quick fox's\tDEN,\r\n\n 1234567.89 (x_y)=>\"Ünï\" e\u0301 \ufb01 Привет 你好。🙂 I'LL  "
)


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, eot: str) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        backend.add_special_tokens([eot])
        backend.encode_special_tokens = True  # Their characters in a text stay text.
        if isinstance(backend.model, models.BPE):
            backend.model.dropout = None
        self.backend, self.eot = backend, eot
        self._vocab: dict[str, int] = backend.get_vocab()
        self.eot_id = self._vocab[eot]
        self.vocab_size = max(self._vocab.values()) + 1

    @classmethod
    def load(cls, spec: str | Path) -> Self:
        """`gpt2`, `bytes`, a hub name, a tokenizer.json, or a folder that holds one."""
        if spec == "bytes":
            vocab = {symbol: byte for byte, symbol in enumerate(_byte_symbols())}
            return cls(_byte_level(models.BPE(vocab, [])), EOT)
        path = Path(spec).expanduser()
        if spec == "gpt2":
            path = _download("openai-community/gpt2")
        elif not path.exists() and isinstance(spec, str) and not spec.endswith(".json"):
            path = _download(spec)
        model = path / MODEL_FILE if path.is_dir() else path
        if not model.is_file():
            raise UserError(f"no tokenizer at {model}; {_CHOICES}")
        config = model.with_name(CONFIG_FILE)
        return cls.parse(
            model.read_bytes(), config.read_bytes() if config.exists() else b"{}", spec
        )

    @classmethod
    def parse(cls, model: bytes, config: bytes, origin: str | Path) -> Self:
        """From the contents of tokenizer.json and tokenizer_config.json."""
        try:
            backend = tokenizers.Tokenizer.from_str(model.decode("utf-8-sig"))
            named = json.loads(config).get("eos_token")
        except Exception as error:  # tokenizers raises the base class.
            raise UserError(f"cannot read the tokenizer {origin} ({error}); {_CHOICES}") from None
        named = named.get("content") if isinstance(named, dict) else named
        for eot in [named] if named else _USUAL_EOTS:
            if backend.token_to_id(eot) is not None:
                return cls(backend, eot)
        raise UserError(
            f"the tokenizer {origin} has no known end-of-text token; name one of its tokens in a "
            f'{CONFIG_FILE} beside it, as {{"eos_token": "..."}}'
        )

    @classmethod
    def train(cls, texts: Iterable[str], size: int) -> Self:
        """A byte-level BPE with `size` tokens in all, or fewer if the text runs out of pairs."""
        backend = _byte_level(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=size - 1, initial_alphabet=_byte_symbols(), show_progress=False
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend, EOT)

    def files(self) -> dict[str, bytes]:
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self.eot,
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        model = self.backend.to_str()
        return {MODEL_FILE: model.encode(), CONFIG_FILE: json.dumps(config, indent=2).encode()}

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            Path(folder, name).write_bytes(content)

    def encode(self, text: str) -> list[int]:
        """The text's tokens, with no end-of-text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"character {error.start + 1} of the text is not valid Unicode; give it as UTF-8"
            ) from None
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        rows = [encoding.ids for encoding in encodings]
        return [self._spell_out_eot(ids) if self.eot_id in ids else ids for ids in rows]

    def _spell_out_eot(self, ids: list[int]) -> list[int]:
        """A unigram model finds `</s>` among its own pieces, whatever the backend is told."""
        letters = [self._vocab[letter] for letter in self.eot if letter in self._vocab]
        return [new for old in ids for new in (letters if old == self.eot_id else [old])]

    def decode(self, ids: ArrayLike) -> str:
        return self.backend.decode(np.asarray(ids).tolist(), skip_special_tokens=False)

    def count_bytes(self, ids: ArrayLike) -> int:
        """The UTF-8 bytes of text that these tokens stand for. Special tokens stand for none."""
        ids = np.asarray(ids, dtype=np.int64)
        if isinstance(self.backend.decoder, decoders.ByteLevel):
            return int(self._byte_lengths[ids].sum())  # Exact even if a character is cut in two.
        return len(self.backend.decode(ids.tolist(), skip_special_tokens=True).encode())

    @cached_property
    def _byte_lengths(self) -> np.ndarray:
        lengths = np.zeros(self.vocab_size, np.int64)
        lengths[list(self._vocab.values())] = list(map(len, self._vocab))
        for index, token in self.backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if token.special else len(token.content.encode())
        return lengths

    @cached_property
    def description(self) -> dict[str, Any]:
        """tokenizer.json, parsed."""
        return json.loads(self.backend.to_str())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what the tokenizer does, since the way it is saved varies between versions."""
        vocab = sorted(self._vocab, key=self._vocab.__getitem__)
        merges = self.description["model"].get("merges", [])
        substance = [vocab, merges, self.eot_id, self.encode(_PROBE)]
        return hashlib.sha256(json.dumps(substance).encode()).hexdigest()[:32]


def bpe_size(spec: str) -> int | None:
    """N for `bpe:N`; None for a tokenizer that exists already."""
    if not spec.startswith("bpe:"):
        return None
    if not re.fullmatch("[0-9]{1,7}", spec[4:]) or int(spec[4:]) < 257:
        raise UserError(
            f"--tokenizer {spec}: N counts the 256 bytes and end-of-text too, so it must be a "
            "whole number from 257 to 9999999, as in bpe:4096"
        )
    return int(spec[4:])


def _byte_symbols() -> list[str]:
    """The character that stands for each byte: itself if printable, else the next spare one."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        model = hf_hub_download(name, MODEL_FILE)
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, CONFIG_FILE)  # It lands beside the model.
    except Exception as error:  # The hub's errors and its HTTP client's share no base.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"no tokenizer {name} on disk or on the Hugging Face hub ({reason}); {_CHOICES}. "
            "bytes and bpe:N need no network"
        ) from None
    return Path(model)
