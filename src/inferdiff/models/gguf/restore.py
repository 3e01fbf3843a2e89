"""A GGUF file as an artifact."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from inferdiff.core.errors import NotRun
from inferdiff.models import generation, weights
from inferdiff.models.artifact import Artifact, coarser, same_values
from inferdiff.models.chat_spec import ChatSpec
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.classes import config_in
from inferdiff.models.facts import Fact, Mismatches
from inferdiff.models.gguf import workarounds
from inferdiff.models.gguf.arithmetic import arithmetic_of_both
from inferdiff.models.gguf.config import config_of
from inferdiff.models.gguf.file import FLOAT_TYPES, GgufFile
from inferdiff.models.gguf.mapping import FileMapping
from inferdiff.models.gguf.names import OUTPUT
from inferdiff.models.gguf.source import GgufWeights, is_known
from inferdiff.models.gguf.tensor import StoredTensor
from inferdiff.models.gguf.text import GgufText
from inferdiff.models.packed.layout import has_plain_weights
from inferdiff.models.rounding import Rounded
from inferdiff.models.stored_weights import Grid, StoredWeights
from inferdiff.models.text import Text
from inferdiff.models.weight_source import ALL_ROWS, WeightSource, pieces_of

_SLACK = 1e-6
"""The error of undoing a converter's arithmetic, such as the one that it adds to a norm."""


class Gguf(GgufFile, Artifact):
    has_tokenizer = True
    needs_only_a_config = True

    def facts_beside_files(self, original: Path) -> dict[str, tuple[Fact, Fact]]:
        if not self.tensors or not (original / "config.json").is_file():
            return {}
        return arithmetic_of_both(self, config_in(original).get_text_config(decoder=True))

    def remedy(self, wrong: Mismatches) -> tuple[list[str], str]:
        return workarounds.remedy(self, wrong)

    def text(self) -> Text:
        return self._text

    @functools.cached_property
    def _text(self) -> Text:
        try:
            return Text() if self.stand_in else GgufText(self.path)
        except Exception:  # transformers rebuilds only the common kinds of tokenizer
            return Text()

    def chat_spec(self) -> ChatSpec | None:
        text = self.text()
        if not isinstance(text, GgufText):
            return None
        ends = [self.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        return ChatSpec(text.tokenizer, {"eos_token_id": ends})

    def reads_original_weights(self, original: Path) -> bool:
        return not self.is_quantized or not is_known(self, config_in(original))

    def weights(self, original: Path | None, dtype: str) -> WeightSource:
        """Quantized weights can only be read from the file. Others are the original's where it has them, rounded."""
        if original is None:
            return GgufWeights(self, self.skeleton())
        if self.is_quantized or not has_plain_weights(original):
            model = weights.skeleton(original)
            model.generation_config = generation.config_in(original)
            shows_the_layout = has_plain_weights(original) and not is_known(self, model.config)
            return GgufWeights(self, model, checkpoint_source(original) if shows_the_layout else None)
        stored = functools.cache(lambda: FileMapping(self, weights.skeleton(original)).stored)

        def is_rounded(name: str, like: torch.Tensor) -> bool:
            is_in_float32 = name in stored() and stored()[name].tensors[0].tensor_type.name == "F32"
            return like.ndim > 1 and not is_in_float32

        return Rounded(original, self.dtype, is_rounded)

    def skeleton(self) -> Any:
        """The model that its metadata describe, without weights."""
        config = config_of(self)
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def compare_tensors(self, original: Artifact) -> Iterator[tuple[str, bool]]:
        if not has_plain_weights(original.path):
            return
        expected = checkpoint_source(original.path)
        actual = GgufWeights(self, expected.model, expected)
        compared = {"F32"} if self.is_quantized else FLOAT_TYPES.keys()
        for name, place in actual.places.items():
            types = {tensor.tensor_type.name for tensor in place.tensors}
            if actual.mapping.is_tied(name) or name not in expected.names or not types <= compared:
                continue
            yield _label(actual, name), _is_same(actual, expected, name, coarser(*map(FLOAT_TYPES.__getitem__, types)))

    def stored_weights(self, original: WeightSource) -> StoredWeights:
        source = GgufWeights(self, original.model, original)
        return StoredWeights(
            lambda name, rows: source.read(name, rows).float(),
            lambda name: _grid_of(source.places[name].tensors[0]),
            functools.partial(_label, source),
            left_out=[name for name, _ in original.model.named_parameters() if name not in source.places],
        )


def _is_same(actual: GgufWeights, expected: WeightSource, name: str, stored_dtype: str) -> bool:
    """Whether a tensor is the original's, up to the coarser of the dtypes that the two are stored in."""
    place = actual.places[name]
    slack = _SLACK if place.is_rearranged else 0.0
    shape = actual.mapping.parameters[name].shape
    for rows in pieces_of(shape) if place.keeps_rows else [ALL_ROWS]:
        true = expected.read(name, rows)
        dtype = coarser(stored_dtype, str(true.dtype).removeprefix("torch.")) if true.is_floating_point() else "float32"
        if not same_values(actual.read(name, rows).float().numpy(), true.float().numpy(), dtype, slack):
            return False
    return True


def _label(source: GgufWeights, parameter: str) -> str:
    """What a finding calls a parameter of the original."""
    tensor = source.places[parameter].name
    if parameter == source.mapping.head_without_tensor:
        return f"{OUTPUT} (the file has none, so llama.cpp uses {tensor})"
    return tensor


def _grid_of(tensor: StoredTensor) -> Grid | None:
    kind = tensor.tensor_type.name
    if not tensor.is_quantized:
        return None
    if kind == "NVFP4":
        return Grid(4, 16, symmetric=True, mantissa=1)
    if kind.endswith("FP4"):
        return Grid(4, 32, symmetric=True, mantissa=1, scales_by_twos=True)
    bits = re.match(r"I?Q(\d)", kind)
    if not bits:
        raise NotRun(f"inferdiff does not know what {kind} should cost")
    return Grid(int(bits[1]), 32, symmetric=True)


def open_gguf(path: Path) -> Gguf:
    """Open a GGUF file. The last few are remembered until they change."""
    state = path.stat()
    return _opened(path, (state.st_ino, state.st_size, state.st_mtime_ns))


@functools.lru_cache(maxsize=4)
def _opened(path: Path, state: object) -> Gguf:
    return Gguf(path)
