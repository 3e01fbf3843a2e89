"""Between text and token ids. Both sides of every comparison get the same ids from here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from inferdiff.errors import UsageError, first_line
from inferdiff.models.files import ModelFiles

Messages = list[dict[str, str]]

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "*.model", "*.spm")


class Text:
    """A model's tokenizer. A model saved without one shows its ids as numbers, and cannot encode."""

    def __init__(self, files: ModelFiles) -> None:
        self._tokenizer: Any = None
        if any(any(files.folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            loader = PreTrainedTokenizerFast if files.name.startswith("tiny:") else AutoTokenizer
            try:
                self._tokenizer = loader.from_pretrained(files.folder, trust_remote_code=False)
            except Exception as error:
                raise UsageError(f"Cannot load the tokenizer of {files.name} ({first_line(error)}).") from error
        self.can_encode = self._tokenizer is not None
        self.control_tokens: tuple[str, ...] = tuple(self._tokenizer.all_special_tokens) if self.can_encode else ()
        self.control_ids: frozenset[int] = frozenset(self._tokenizer.all_special_ids if self.can_encode else ())

    def encode(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str):
            return list(self._tokenizer(prompt)["input_ids"])
        if not self._tokenizer.chat_template:
            return self.encode("".join(f"{turn['role']}: {turn['content']}\n" for turn in prompt) + "assistant:")
        text = self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        if not self.can_encode:
            return " ".join(map(str, tokens))
        try:
            return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
        except (IndexError, KeyError, TypeError):  # a model may have more ids than its tokenizer
            return " ".join(map(str, tokens))
