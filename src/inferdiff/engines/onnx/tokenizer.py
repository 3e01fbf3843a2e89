"""The tokenizer of ONNX Runtime GenAI, which reads the folder's files with code of its own. It loads no weights."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import TokenizerInfo
from inferdiff.core.trace import Ints


class OnnxTokenizer:
    def __init__(self, folder: Path) -> None:
        genai.disable_telemetry_events()
        try:
            self._usual = genai.Tokenizer(str(folder))
            self._verbatim = genai.Tokenizer(str(folder))
        except RuntimeError as error:
            raise NotRun(f"the engine cannot load the folder's tokenizer: {first_line(error)}") from error
        self._verbatim.update_options(add_special_tokens="false", skip_special_tokens="false")
        model = json.loads((folder / "genai_config.json").read_bytes())["model"]
        definition = json.loads((folder / "tokenizer.json").read_bytes())
        added = [token["id"] for token in definition.get("added_tokens", ())]
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        self.info = TokenizerInfo(
            vocabulary=model["vocab_size"],
            bos=model.get("bos_token_id"),
            eos=None,
            control_ids=tuple(token for token in added if not self._usual.decode(np.array([token], np.int32))),
            has_chat_template=bool(config.get("chat_template")) or (folder / "chat_template.jinja").is_file(),
        )

    def encode(self, texts: Sequence[str], *, framed: bool = False) -> list[Ints]:
        tokenizer = self._usual if framed else self._verbatim
        with engine_call("Tokenizing"):
            return [np.array(tokenizer.encode(text), np.int32) for text in texts]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        with engine_call("Decoding"):
            return [self._verbatim.decode(np.array(ids, np.int32)) for ids in sequences]

    def stream(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        with engine_call("Streaming"):
            return ["".join(map(self._verbatim.create_stream().decode, ids)) for ids in sequences]

    def chat(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> list[int]:
        given = {"tools": json.dumps(tools)} if tools else {}
        with engine_call("Applying the chat template"):
            text = self._usual.apply_chat_template(json.dumps(messages), add_generation_prompt=True, **given)
        return list(self._usual.encode(text).tolist())
