"""Run llama.cpp's own ``convert_hf_to_gguf.py``. It needs torch and transformers, so it runs beside inferdiff."""

from __future__ import annotations

import contextlib
import logging
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import CONFIG_MAPPING

from inferdiff.core.errors import NotRun, first_line
from inferdiff.models.gguf.vocabulary import write_vocabulary

SCRIPT = "convert_hf_to_gguf.py"
_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class Converter:
    def __init__(self, script: Path) -> None:
        try:
            with mock.patch.object(sys, "path", [str(script.parent), *sys.path]):
                self._main = runpy.run_path(str(script))["main"]
        except Exception as error:
            advice = "pip install sentencepiece mistral-common" if isinstance(error, ImportError) else "try another"
            raise NotRun(f"{script} does not start ({first_line(error)}): {advice}") from error

    def convert(self, folder: Path, target: Path, dtype: str) -> None:
        base = self._main.__globals__["ModelBase"]
        read = base.load_hparams
        write = base.write

        def write_with_any_tokenizer(model: Any) -> None:
            own_set_vocab = model.set_vocab
            fields = model.gguf_writer.kv_data

            def set_vocab() -> None:
                before = dict(fields[0])
                with contextlib.suppress(Exception):  # it knows tokenizers by a hash, and refuses any other
                    own_set_vocab()
                    if fields[0]["tokenizer.ggml.model"].value != "gpt2" or "tokenizer.ggml.merges" in fields[0]:
                        return
                fields[0] = before
                write_vocabulary(model.gguf_writer, folder, model.hparams["vocab_size"])

            model.set_vocab = set_vocab
            write(model)

        arguments = [str(folder), "--outfile", str(target), "--outtype", _TYPES[dtype], "--model-name", "model"]
        with (
            mock.patch.object(sys, "argv", [SCRIPT, *arguments]),
            mock.patch.object(base, "load_hparams", staticmethod(lambda *given: _as_of_release_4(read(*given)))),
            mock.patch.object(base, "write", write_with_any_tokenizer),
            mock.patch.object(logging, "basicConfig"),
        ):
            try:
                self._main()
            except SystemExit as error:
                raise NotRun("this release of llama.cpp's converter does not know the architecture") from error
            except Exception as error:
                raise NotRun(f"llama.cpp's converter fails on this model: {first_line(error)}") from error


def _as_of_release_4(config: dict[str, Any]) -> dict[str, Any]:
    """The config with the fields that transformers 4 would have written.

    Converters from before transformers 5 do not read ``rope_parameters``, and silently lose the RoPE base.
    """
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _as_of_release_4(config["text_config"])
    stated = config.get("rope_parameters") or {}
    rope = stated.get("full_attention") or stated
    older = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if "partial_rotary_factor" in rope:
        older["rotary_pct"] = rope["partial_rotary_factor"]
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope
    kind = config.get("model_type")
    renamed = CONFIG_MAPPING[kind].attribute_map if kind in CONFIG_MAPPING else {}
    of_experts = {old: config[new] for old, new in renamed.items() if new in config and "expert" in old}
    return of_experts | config | older
