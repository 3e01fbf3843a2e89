"""A CTranslate2 folder as an artifact: its text, and its weights beside the original's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from inferdiff.core.errors import NotInstalled, NotRun, UsageError, first_line
from inferdiff.core.options import DTYPES, INTEGER_DTYPES
from inferdiff.core.trace import Floats
from inferdiff.models import conversion, memory, weights
from inferdiff.models.artifact import Artifact, same_values
from inferdiff.models.ctranslate2.folder import Ct2Folder, ids_of
from inferdiff.models.facts import END_TOKENS, Fact, Mismatches
from inferdiff.models.files import ModelFiles
from inferdiff.models.rounding import InIntegers
from inferdiff.models.text import CheckpointText, Text
from inferdiff.models.weight_source import WeightSource


class Ct2Model(Ct2Folder, Artifact):
    only_rounds = True

    def remedy(self, wrong: Mismatches) -> tuple[list[str], str]:
        if END_TOKENS not in wrong or len(wrong[END_TOKENS][0].value) < 2:
            return [], ""
        advice = "A CTranslate2 folder can name only one end token. Pass them all as end_token in each call."
        return [END_TOKENS], advice

    @property
    def size(self) -> int:
        return self.file.stat().st_size

    def facts_beside(self, text: Text) -> dict[str, tuple[Fact, Fact]]:
        """The first entry of the vocabulary that is not in the tokenizer's place, as a pair of facts.

        CTranslate2 takes tokens as strings, so an entry in another place is another token to the weights.
        """
        if not isinstance(text, CheckpointText):
            return {}
        expected = actual = "in the tokenizer's order"
        for piece, token in sorted(text.tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
            if token < len(self.target) and self.target[token] != piece:
                expected = f"{piece!r} at {token}"
                actual = f"{self.target[token]!r} at {token}"
                break
        return {"vocabulary": (Fact(expected, ""), Fact(actual, "vocabulary.json"))}

    def text(self) -> Text:
        return VocabularyText(self)

    def weights(self, original: Path | None, dtype: str) -> WeightSource:
        if original is None:
            return super().weights(original, dtype)
        computed = dtype.partition("_")[0] if dtype in INTEGER_DTYPES else None
        return InIntegers(original, *self.storage(), computed)

    def compare_tensors(self, original: Artifact) -> Iterator[tuple[str, bool]]:
        """Whether each tensor is that of a fresh conversion, which knows how the matrices are named and fused."""
        if reason := memory.too_large(original.parameters, "cpu", "bfloat16"):
            raise NotRun(f"the model is too large to convert again: {reason}")
        fresh = Ct2Folder(to_ctranslate2(original.as_checkpoint()))
        if fresh.path == self.path:
            return
        for name, variable in self.variables.items():
            if name in fresh.variables:
                stored, step = self._dequantized_variable(name)
                dtype = variable.dtype if variable.dtype in DTYPES else self.storage()[0]
                yield name, same_values(stored, fresh.values(name), dtype, step)

    def _dequantized_variable(self, name: str) -> tuple[Floats, float]:
        """A variable's values, and the largest step between them if they are stored as integers."""
        stored = self.values(name)
        if f"{name}_scale" not in self.variables:
            return stored, 0.0
        steps = 1 / self.values(f"{name}_scale").reshape(-1, *[1] * (stored.ndim - 1))
        return stored * steps, float(np.abs(steps).max())


def to_ctranslate2(files: ModelFiles, quantization: str | None = None) -> Path:
    """Convert with CTranslate2's own converter, by default in the original's dtype: it can quantize as it loads."""
    try:
        from ctranslate2.converters import TransformersConverter
    except ImportError as error:
        raise NotInstalled(f"converting needs it beside inferdiff: {first_line(error)}") from error

    def make(folder: Path) -> None:
        try:
            TransformersConverter(str(files.folder)).convert(str(folder / "model"), quantization=quantization)
        except (MemoryError, OSError):
            raise
        except Exception as error:
            weights.load_whole(files.folder)  # names the tensor, if the checkpoint is at fault
            raise NotRun(
                f"CTranslate2's converter refuses this model: {first_line(error).split(' (supported')[0]}"
            ) from error

    return conversion.derived(files, f"ctranslate2-{quantization or 'whole'}", make, "ctranslate2") / "model"


class VocabularyText(Text):
    """The text of a CTranslate2 folder, split by a tokenizer file that lies in it, or else at spaces."""

    can_encode = True

    def __init__(self, folder: Ct2Folder) -> None:
        self._folder = folder
        self._ids = ids_of(folder.source)
        named = {str(folder.config.get(f"{role}_token")) for role in ("bos", "eos", "unk")}
        self.control_tokens = tuple(sorted((named | {"<s>", "</s>", "<unk>", "<blank>", "<pad>"}) & {*folder.target}))
        self.control_ids = frozenset(map(folder.target.index, self.control_tokens))
        self._json = self._pieces = None
        models = [path for pattern in ("source.spm", "*.model", "*.spm") for path in sorted(folder.path.glob(pattern))]
        file = folder.path / "tokenizer.json"
        try:
            if file.is_file():
                self._json = tokenizers.Tokenizer.from_file(str(file))
            elif models:
                file = models[0]
                self._pieces = _sentencepiece(file)
        except Exception as error:
            raise UsageError(f"Cannot load the tokenizer {file} ({first_line(error)}).") from error
        self.reads_prose = bool(self._json or self._pieces)

    def encode_text(self, text: str) -> list[int]:
        if self._json:
            words = self._json.encode(text).tokens
        else:
            words = self._pieces.encode(text, out_type=str) if self._pieces else text.split()
        unknown = self._ids.get(self._folder.config.get("unk_token", "<unk>"), 0)
        return [self._ids.get(word, unknown) for word in words]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._joined(tokens, self._folder.target)

    def decode_prompt(self, tokens: Sequence[int]) -> str:
        return self._joined(tokens, self._folder.source)

    def token_of(self, piece: str) -> int | None:
        return self._folder.target.index(piece) if piece in self._folder.target else None

    def _joined(self, tokens: Sequence[int], vocabulary: list[str]) -> str:
        words = [vocabulary[token] if token < len(vocabulary) else f"[{token}]" for token in tokens]
        if self._json and self._json.decoder:
            return str(self._json.decoder.decode(words))
        if self._pieces or any("\u2581" in word for word in words):
            return "".join(words).replace("\u2581", " ").removeprefix(" ")
        return " ".join(words)


def _sentencepiece(file: Path) -> Any:
    import sentencepiece  # comes with the ctranslate2 extra

    return sentencepiece.SentencePieceProcessor(model_file=str(file))
