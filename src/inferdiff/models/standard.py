"""What a tokenizer is compared with: the original's own ``tokenizer.json``, run by the tokenizers library."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from inferdiff.core.errors import NotRun, UsageError, first_line
from inferdiff.core.trace import Ints
from inferdiff.models.text import CheckpointText, Text

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles

FILE = "tokenizer.json"
AUTO = "AutoTokenizer"


def frame_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer puts before a prompt, and those after it."""
    bare = tokenizer.encode(["a"], framed=False)[0].tolist()
    framed = tokenizer.encode(["a"], framed=True)[0].tolist()
    for start in range(len(framed)):
        if framed[start : start + len(bare)] == bare:
            return framed[:start], framed[start + len(bare) :]
    return framed, []


class Standard:
    def __init__(self, files: ModelFiles, text: Text) -> None:
        import tokenizers  # late: an installation for servers lacks it

        self.name = FILE if (files.folder / FILE).is_file() else AUTO
        backend = getattr(text.tokenizer, "backend_tokenizer", None) if isinstance(text, CheckpointText) else None
        if self.name == AUTO and backend is None:
            raise NotRun(f"the original has no {FILE}, and transformers cannot make one")
        try:
            if backend is None or self.name == FILE:
                source = (files.folder / FILE).read_text(encoding="utf-8")
            else:
                source = backend.to_str()
            self._tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:
            raise UsageError(f"Cannot load the {FILE} of {files.name} ({first_line(error)}).") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size: int = self._tokenizer.get_vocab_size()
        self.added = dict(self._tokenizer.get_added_tokens_decoder())
        decoder = json.dumps(json.loads(source).get("decoder"))
        self.keeps_spaces = "WordPiece" not in decoder
        self.adds_a_space = "\\u2581" in decoder

    def encode(self, texts: Sequence[str], *, framed: bool = False) -> list[Ints]:
        encoded = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=framed)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encoded]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return list(self._tokenizer.decode_batch([list(tokens) for tokens in sequences], skip_special_tokens=False))

    def words(self, text: str) -> int:
        """Into how many parts the pre-tokenizer splits a text before any merging."""
        return len(set(self._tokenizer.encode(text, add_special_tokens=False).word_ids))

    def start(self, text: str, tokens: int) -> str:
        """As much of a text as makes this many tokens."""
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return text[: offsets[tokens][0]] if tokens < len(offsets) else text

    def piece(self, token: int) -> str:
        """A token as people read it: its text, or its entry in the vocabulary if it is only a part of a character."""
        entry = self._tokenizer.id_to_token(token)
        [text] = self.decode([[token]])
        if entry is None:
            return f"[{token}]"
        return str(entry).replace("\u2581", " ") if self.adds_a_space or "\ufffd" in text else text
