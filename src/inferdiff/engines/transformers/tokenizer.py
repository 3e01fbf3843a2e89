"""``AutoTokenizer``, as a side of its own: it rebuilds parts of a tokenizer, and can get them wrong."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import TokenizerInfo
from inferdiff.core.trace import Ints
from inferdiff.engines.transformers import releases
from inferdiff.models.remote_code import is_trusted


class AutoTokenizerSide:
    def __init__(self, folder: Path) -> None:
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted())
        except Exception as error:
            releases.excuse_tokenizer(error)
            raise UsageError(f"Cannot load the tokenizer of {folder} ({first_line(error)}).") from error

    @functools.cached_property
    def info(self) -> str:
        """Its class, and a hash of all that it was built from."""
        tokenizer = self.tokenizer
        is_fast = hasattr(tokenizer, "backend_tokenizer")
        definition = tokenizer.backend_tokenizer.to_str() if is_fast else sorted(tokenizer.get_vocab().items())
        digest = hashlib.sha256(ascii((definition, tokenizer.chat_template)).encode()).hexdigest()
        return f"{type(tokenizer).__name__} {digest[:12]}"

    def prompt(self, content: str | list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> list[int]:
        """The ids of a text or a conversation. A template that asks for the date always gets the same one."""
        templated = not isinstance(content, str) and bool(self.tokenizer.chat_template)
        text = content if isinstance(content, str) else "\n".join(turn["content"] for turn in content)
        if templated:
            given = {"tools": tools} if tools else {}
            with releases.fixed_date(), engine_call("Applying the chat template"):
                text = self.tokenizer.apply_chat_template(content, add_generation_prompt=True, tokenize=False, **given)
        return list(self.encode([text], framed=not templated)[0].tolist())

    def encode(self, texts: Sequence[str], *, framed: bool = False) -> list[Ints]:
        with engine_call("Tokenizing"):
            encoded = self.tokenizer(list(texts), add_special_tokens=framed, return_attention_mask=False, verbose=False)
        return [np.array(tokens, dtype=np.int32) for tokens in encoded["input_ids"]]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decode without the tidying of spaces that a checkpoint may ask for on top of its decoder."""
        with engine_call("Decoding"):
            return [str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)) for ids in sequences]


class FolderTokenizer:
    """The tokenizer that a folder's users get: ``AutoTokenizer``, with all the defaults that the folder's files set."""

    def __init__(self, folder: Path) -> None:
        self._side = AutoTokenizerSide(folder)
        self._tokenizer = tokenizer = self._side.tokenizer
        added = tokenizer.added_tokens_decoder
        self.info = TokenizerInfo(
            vocabulary=len(tokenizer),
            bos=tokenizer.bos_token_id,
            eos=tokenizer.eos_token_id,
            control_ids=tuple(token for token in added if not tokenizer.decode([token], skip_special_tokens=True)),
            has_chat_template=bool(tokenizer.chat_template),
        )

    def encode(self, texts: Sequence[str], *, framed: bool = False) -> list[Ints]:
        return self._side.encode(texts, framed=framed)

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        with engine_call("Decoding"):
            return [str(self._tokenizer.decode(list(ids))) for ids in sequences]

    def chat(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> list[int]:
        given = {"tools": tools} if tools else {}
        with engine_call("Applying the chat template"):
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **given)
        return list(self.encode([text])[0].tolist())
