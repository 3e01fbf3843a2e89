"""Between text and token ids. Both sides of every comparison get the same ids from here."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from inferdiff.core.errors import UsageError, first_line
from inferdiff.models.ctranslate2 import Ct2Folder, ids_of
from inferdiff.models.files import ModelFiles

Messages = list[dict[str, str]]

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "*.model", "*.spm")


class Text:
    """The text of a model without a tokenizer: it shows its ids as numbers, and cannot encode."""

    can_encode = False
    reads_prose = False
    """Whether it splits any text, as the packaged prompts need."""
    control_tokens: tuple[str, ...] = ()
    control_ids: frozenset[int] = frozenset()

    def encode(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str):
            return self.encode_text(prompt)
        return self.encode_text("".join(f"{turn['role']}: {turn['content']}\n" for turn in prompt) + "assistant:")

    def encode_text(self, text: str) -> list[int]:
        raise UsageError("The model has no tokenizer, so it cannot read text.")

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))

    def decode_prompt(self, tokens: Sequence[int]) -> str:
        """It differs from ``decode`` where the encoder has a vocabulary of its own."""
        return self.decode(tokens)

    def token_of(self, piece: str) -> int | None:
        """The id under which the model would generate this entry of its vocabulary."""
        return None


class CheckpointText(Text):
    can_encode = reads_prose = True

    def __init__(self, files: ModelFiles) -> None:
        loader = PreTrainedTokenizerFast if files.name.startswith("tiny:") else AutoTokenizer
        try:
            self.tokenizer: Any = loader.from_pretrained(files.folder, trust_remote_code=False)
        except Exception as error:
            raise UsageError(f"Cannot load the tokenizer of {files.name} ({first_line(error)}).") from error
        self.folder = files.folder
        self.control_tokens = tuple(self.tokenizer.all_special_tokens)
        self.control_ids = frozenset(self.tokenizer.all_special_ids)

    def encode(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str) or not self.tokenizer.chat_template:
            return super().encode(prompt)
        text = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def encode_text(self, text: str) -> list[int]:
        return list(self.tokenizer(text)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        try:
            return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
        except (IndexError, KeyError, TypeError):  # a model may have more ids than its tokenizer
            return super().decode(tokens)

    def token_of(self, piece: str) -> int | None:
        token: int | None = self.tokenizer.get_vocab().get(piece)
        return token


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
        try:
            if (file := folder.path / "tokenizer.json").is_file():
                self._json = tokenizers.Tokenizer.from_file(str(file))
            elif models:
                self._pieces = _sentencepiece(file := models[0])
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


def text_of(files: ModelFiles) -> Text:
    return CheckpointText(files) if any(any(files.folder.glob(name)) for name in _TOKENIZER_FILES) else Text()


def _sentencepiece(file: Path) -> Any:
    import sentencepiece  # comes with the ctranslate2 extra

    return sentencepiece.SentencePieceProcessor(model_file=str(file))
