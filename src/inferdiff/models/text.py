"""Between text and token ids. Both sides of every comparison get the same ids from here."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError, first_line
from inferdiff.models.remote_code import is_trusted

Messages = list[dict[str, str]]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "*.model", "*.spm")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in _TOKENIZER_FILES)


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
        """The text of a prompt. It differs from ``decode`` where the encoder has a vocabulary of its own."""
        return self.decode(tokens)

    def token_of(self, piece: str) -> int | None:
        """The id under which the model would generate this entry of its vocabulary."""
        return None


class CheckpointText(Text):
    """The text of a model whose tokenizer transformers loads."""

    can_encode = reads_prose = True

    def __init__(self, name: str, folder: Path) -> None:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast  # late: a worker reads formats without it

        loader = PreTrainedTokenizerFast if name.startswith("tiny:") else AutoTokenizer
        try:
            tokenizer = loader.from_pretrained(folder, trust_remote_code=is_trusted())
        except Exception as error:
            raise UsageError(f"Cannot load the tokenizer of {name} ({first_line(error)}).") from error
        self.folder = folder
        self._adopt(tokenizer)

    def _adopt(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.control_tokens = tuple(tokenizer.all_special_tokens)
        self.control_ids = frozenset(tokenizer.all_special_ids)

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
