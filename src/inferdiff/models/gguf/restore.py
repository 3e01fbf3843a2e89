"""A GGUF file as an artifact: its weights as transformers holds them, dequantized."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.trace import Floats
from inferdiff.models import weights
from inferdiff.models.artifact import Artifact, coarser, same_values
from inferdiff.models.chat_spec import ChatSpec
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.classes import config_in
from inferdiff.models.facts import Mismatches
from inferdiff.models.gguf import places, workarounds
from inferdiff.models.gguf.file import FLOAT_TYPES, GgufFile
from inferdiff.models.gguf.layout import ARCHITECTURES, settings_of
from inferdiff.models.gguf.text import GgufText
from inferdiff.models.overlay import Converted
from inferdiff.models.rounding import Rounded
from inferdiff.models.stored_weights import Grid, StoredWeights
from inferdiff.models.text import Text
from inferdiff.models.weight_source import ALL_ROWS, WeightSource

_NEEDS_ORIGINAL = "it has no reference for this file: run `inferdiff compare ORIGINAL FILE`"


class Gguf(GgufFile, Artifact):
    has_tokenizer = True

    @property
    def _types(self) -> dict[str, str]:
        return {name: tensor.tensor_type.name for name, tensor in self.tensors.items()}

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

    def weights(self, original: Path | None, dtype: str) -> WeightSource:
        if original is None:
            return _Alone(self)
        if not self._is_quantized:
            return self._rounded_weights(original)
        return Converted(checkpoint_source(original), functools.partial(self._quantized_weights, original))

    def _quantized_weights(self, original: Path) -> dict[str, Callable[[], Floats]]:
        load = weights.skeleton if places.is_known(config_in(original)) else weights.load_whole
        model = load(original)
        types = self._types
        return {
            name: functools.partial(place.read, self.values, model.get_parameter(name).data)
            for name, place in places.places_in(self, model).items()
            if types[place.name] != "F32"
        }

    @property
    def _is_quantized(self) -> bool:
        return not set(self._types.values()) <= FLOAT_TYPES.keys()

    def _rounded_weights(self, original: Path) -> WeightSource:
        """What a file of 16-bit floats should hold: the original's matrices, rounded."""
        names = functools.cache(lambda: places.names_in(self, weights.skeleton(original)))
        types = self._types
        return Rounded(
            original, self.dtype, lambda name, like: like.ndim > 1 and types.get(names().get(name, "")) != "F32"
        )

    def skeleton(self) -> Any:
        """The model that its metadata describe, without weights."""
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(_config(self), dtype=torch.float32)

    def compare_tensors(self, original: Artifact) -> Iterator[tuple[str, bool]]:
        model = weights.load_whole(original.path)
        types = self._types
        parameters = dict(model.named_parameters())
        compared = {"F32"} if self._is_quantized else FLOAT_TYPES.keys()
        for name, place in places.places_in(self, model).items():
            if name in parameters and types[place.name] in compared:
                true = parameters[name].data
                dtype = coarser(FLOAT_TYPES[types[place.name]], str(true.dtype).removeprefix("torch."))
                step = 0 if places.is_known(model.config) else 1e-6  # adding one to a norm rounds it
                same = same_values(place.read(self.values, true), true.float().numpy(), dtype, step)
                yield self._label(model, name, place.name), same

    def _label(self, model: Any, parameter: str, tensor: str) -> str:
        """What a finding calls a parameter of the original."""
        if parameter == places.head_without_tensor(self, model):
            return f"{places.OUTPUT} (the file has none, so llama.cpp uses {tensor})"
        return tensor

    def stored_weights(self, model: Any) -> StoredWeights:
        place_of = places.places_in(self, model)

        def values(name: str) -> torch.Tensor:
            return torch.from_numpy(place_of[name].read(self.values, model.get_parameter(name).data.cpu()))

        def grid(name: str) -> Grid | None:
            kind = self.tensors[place_of[name].name].tensor_type
            if gguf.GGML_QUANT_SIZES[kind][0] == 1:
                return None
            if kind.name == "NVFP4":
                return Grid(4, 16, symmetric=True, mantissa=1)
            if kind.name.endswith("FP4"):
                return Grid(4, 32, symmetric=True, mantissa=1, scales_by_twos=True)
            bits = re.match(r"I?Q(\d)", kind.name)
            if not bits:
                raise NotRun(f"inferdiff does not know what {kind.name} should cost")
            return Grid(int(bits[1]), 32, symmetric=True)

        left_out = [name for name, _ in model.named_parameters() if name not in place_of]
        return StoredWeights(
            values, grid, lambda name: self._label(model, name, place_of[name].name), left_out=left_out
        )


def open_gguf(path: Path) -> Gguf:
    """Open a GGUF file. The last few are remembered until they change."""
    state = path.stat()
    return _opened(path, (state.st_ino, state.st_size, state.st_mtime_ns))


@functools.lru_cache(maxsize=4)
def _opened(path: Path, state: object) -> Gguf:
    return Gguf(path)


class _Alone(WeightSource):
    """A file's dequantized weights, without an original."""

    def __init__(self, file: Gguf) -> None:
        self._file = file
        self.model = file.skeleton()
        self._places = places.known_places(file, self.model)

    def check(self) -> None:
        read = {place.name for place in self._places.values()}
        if unread := sorted(self._file.tensors.keys() - read - {"rope_freqs.weight"}):
            raise NotRun(f"inferdiff does not know the tensor {unread[0]}, so {_NEEDS_ORIGINAL}")

    @property
    def names(self) -> Collection[str]:
        self.check()
        return self._places.keys()

    def read(self, name: str, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
        values = self._places[name].read(self._file.values, self.model.get_parameter(name))
        return torch.tensor(values[rows], device=device).contiguous()

    def stored_bytes(self, name: str) -> int:
        return int(self._file.tensors[self._places[name].name].n_bytes)

    def read_ahead(self, name: str, rows: slice = ALL_ROWS) -> None:
        """The file is mapped, so the system reads ahead by itself."""


def _config(file: GgufFile) -> Any:
    if file.architecture not in ARCHITECTURES.values():
        raise NotRun(f"inferdiff does not know the GGUF layout of {file.architecture}, so {_NEEDS_ORIGINAL}")
    fields = {field: file.setting(key) for key, field in settings_of(file.architecture).items() if file.setting(key)}
    try:
        fields |= {"vocab_size": int(file.tensors["token_embd.weight"].shape[1]), "tie_word_embeddings": False}
        if file.architecture != "gpt2":
            fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
            fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
            fields["rope_parameters"] = _rope(file, fields["head_dim"], fields["max_position_embeddings"])
        return transformers.AutoConfig.for_model(file.architecture, bos_token_id=None, eos_token_id=None, **fields)
    except (KeyError, ValueError) as error:
        raise NotRun(f"{file.path.name} does not describe a whole model ({first_line(error)})") from error


def _rope(file: GgufFile, head: int, context: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", 1e4)}
    kind = file.setting("rope.scaling.type", "linear")
    factor = file.setting("rope.scaling.factor", file.setting("rope.scale_linear", 1.0)) or 1.0
    by_frequency = "rope_freqs.weight" in file.tensors
    rotates_a_part = file.setting("rope.dimension_count", head) != head
    if kind not in ("none", "linear") or rotates_a_part or (by_frequency and factor != 1):
        raise NotRun(f"inferdiff does not know this kind of RoPE, so {_NEEDS_ORIGINAL}")
    if by_frequency:  # long RoPE with one table for all lengths divides each frequency by its own factor
        table = file.values("rope_freqs.weight").tolist()
        rope |= {"rope_type": "longrope", "short_factor": table, "long_factor": table, "factor": 1.0}
        return rope | {"attention_factor": 1.0, "original_max_position_embeddings": context}
    if kind == "linear" and factor != 1:
        return rope | {"rope_type": "linear", "factor": factor}
    return rope
