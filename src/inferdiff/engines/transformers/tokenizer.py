"""``AutoTokenizer``, as a side of its own: it rebuilds parts of a tokenizer, and can get them wrong."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import transformers

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.failures import engine_call
from inferdiff.core.trace import Ints
from inferdiff.engines.transformers import releases


class AutoTokenizerSide:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            releases.excuse_tokenizer(error)
            raise UsageError(f"Cannot load the tokenizer of {folder} ({first_line(error)}).") from error

    def encode(self, texts: Sequence[str], *, framed: bool = False) -> list[Ints]:
        with engine_call("Tokenizing"):
            encoded = self._tokenizer(
                list(texts), add_special_tokens=framed, return_attention_mask=False, verbose=False
            )
        return [np.array(tokens, dtype=np.int32) for tokens in encoded["input_ids"]]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Without the tidying of spaces that a checkpoint may ask for on top of its decoder."""
        with engine_call("Decoding"):
            return [str(self._tokenizer.decode(list(each), clean_up_tokenization_spaces=False)) for each in sequences]
