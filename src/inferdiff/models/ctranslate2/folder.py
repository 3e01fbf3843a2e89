"""A CTranslate2 folder: the index of its ``model.bin``, its config and its vocabularies."""

from __future__ import annotations

import math
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from inferdiff.core.documents import parse
from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.trace import Floats, Precision
from inferdiff.judge.floor import EPSILON
from inferdiff.models import facts, rope
from inferdiff.models.facts import Fact, Facts

DTYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")
"""In the order of their ids in the file."""
_SPECS = {"TransformerSpec": True, "TransformerBase": True, "TransformerBig": True, "TransformerDecoderSpec": False}
"""The models that generate text from text, and whether each has an encoder."""
_SCALINGS = {0: "linear", 1: "longrope", 2: "llama3"}


def ids_of(vocabulary: list[str]) -> dict[str, int]:
    """The id of each entry. The first of equal ones counts, as in the engine: its converter pads T5's with repeats."""
    return {word: token for token, word in reversed(list(enumerate(vocabulary)))}


def precision_of(compute_type: str) -> Precision:
    """The number formats of a compute type, such as ``float16`` or ``int8_float16``."""
    if not compute_type.startswith("int"):
        return Precision.plain(compute_type or "float32")
    integers, _, floats = compute_type.partition("_")
    floats = floats or "float32"
    activations = {"int8": "int8/row", "int16": "int16/fixed"}.get(integers, floats)
    return Precision(floats, activations, floats)


@dataclass(frozen=True)
class Variable:
    """One tensor of ``model.bin``. Its offset and size are in bytes."""

    shape: tuple[int, ...]
    dtype: str
    offset: int
    size: int


class Ct2Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path / "model.bin"
        self.variables: dict[str, Variable] = {}
        self._aliases: dict[str, str] = {}
        try:
            with self.file.open("rb") as file:
                spec = self._read_index(file)
        except (struct.error, UnicodeDecodeError, IndexError) as error:
            raise UsageError(f"{self.file} is cut off, or is not a CTranslate2 model.") from error
        except OSError as error:
            raise UsageError(f"Cannot read {self.file}: {error.strerror}.") from error
        if spec not in _SPECS:
            raise UsageError(f"{path} holds a {spec}, which does not generate text from text.")
        self.encoder_decoder = _SPECS[spec]
        self.config: dict[str, Any] = _json(path / "config.json", dict) if (path / "config.json").exists() else {}
        self.target = self._vocabulary("target")
        self.source = self._vocabulary("source")
        self.parameters = sum(math.prod(variable.shape) for variable in self.variables.values())

    def storage(self) -> tuple[str, str | None]:
        """The dtype that most floats are stored in, and that of the matrices if they are integers."""
        sizes: Counter[str] = Counter()
        for name, variable in self.variables.items():
            if variable.shape and not name.endswith("_scale"):
                sizes[variable.dtype] += variable.size
        floats = max(("float32", "float16", "bfloat16"), key=sizes.__getitem__)
        return floats, next((dtype for dtype in ("int8", "int16") if sizes[dtype]), None)

    def values(self, name: str) -> Floats:
        variable = self.variables[name]
        raw = "<u2" if variable.dtype == "bfloat16" else variable.dtype
        values = np.fromfile(self.file, raw, math.prod(variable.shape), offset=variable.offset).reshape(variable.shape)
        return (values.astype(np.uint32) << 16).view(np.float32) if raw == "<u2" else values.astype(np.float32)

    def with_values(self, changed: dict[str, Floats]) -> bytes:
        """The bytes of ``model.bin`` with some variables replaced, in float32."""
        data = memoryview(self.file.read_bytes())
        parts = []
        done = 0
        for name in sorted(changed, key=lambda name: self.variables[name].offset):
            variable = self.variables[name]
            values = changed[name].astype("<f4").tobytes()
            header = struct.pack("<BI", DTYPES.index("float32"), len(values))  # it stands just before the values
            parts += [data[done : variable.offset - len(header)], memoryview(header + values)]
            done = variable.offset + variable.size
        return b"".join([*parts, data[done:]])

    def context(self) -> int | None:
        """The longest sequence, if the model has a table of positions. Nothing else sets a limit."""
        tables = [variable for name, variable in self.variables.items() if name.endswith("encodings/encodings")]
        return min((table.shape[0] for table in tables), default=None)

    def token_id(self, role: str) -> int | None:
        token = self.config.get(f"{role}_token", {"bos": "<s>", "eos": "</s>"}.get(role))
        return self.target.index(token) if token in self.target else None

    def facts(self) -> Facts:
        layers = {name.split("/")[1] for name in self.variables if name.startswith("decoder/layer_")}
        count = sum(layer.removeprefix("layer_").isdecimal() for layer in layers)
        name = "decoder/embeddings/weight"
        known = {
            facts.KIND: facts.kind(self.encoder_decoder, "model.bin"),
            facts.LAYERS: Fact(count, "model.bin"),
            facts.EOS: Fact(self.token_id("eos"), "config.json: eos_token"),
            facts.END_TOKENS: Fact(frozenset({self.token_id("eos")} - {None}), "config.json: eos_token"),
        }
        if embeddings := self.variables.get(self._aliases.get(name, name)):
            known[facts.VOCABULARY] = Fact(embeddings.shape[0], name)
            if "decoder/project_in/weight" not in self.variables:
                known[facts.HIDDEN] = Fact(embeddings.shape[1], name)
        if heads := self._scalar("decoder/num_heads"):
            known[facts.HEADS] = Fact(int(heads), "decoder/num_heads")
        epsilon = self.config.get("layer_norm_epsilon")
        has_layer_norms = any(variable.endswith("/beta") for variable in self.variables)
        default = 1e-5 if has_layer_norms else 1e-6
        known[facts.EPSILON] = Fact(float(epsilon or default), "config.json: layer_norm_epsilon", epsilon is not None)
        attention = [f"decoder/layer_{layer}/self_attention" for layer in range(count)]
        windows = [self._scalar(f"{scope}/sliding_window") or 0 for scope in ("decoder", *attention)]
        known[facts.WINDOW] = Fact(int(max(windows)) or None, "sliding_window")
        rotating = [scope for scope in attention if self._has(f"{scope}/rotary_dim")]
        if rotating:
            distinct = sorted({self._scalar(f"{scope}/rotary_base") or 1e4 for scope in rotating})
            known[facts.ROPE_BASE] = Fact(distinct[0] if len(distinct) == 1 else str(distinct), "rotary_base")
            scaled = next((scope for scope in attention if self._has(f"{scope}/rotary_scaling_type")), attention[0])
            known |= self._scaling_facts(scaled, known)
        if context := self.context():
            known[facts.CONTEXT] = Fact(context, "position_encodings")
        return known

    def _scaling_facts(self, scope: str, known: Facts) -> Facts:
        def stated(name: str, default: float) -> float:
            value = self._scalar(f"{scope}/{name}")
            return default if value is None else value

        kind = _SCALINGS.get(int(stated("rotary_scaling_type", -1)))
        factor = stated("rotary_scaling_factor", 1)
        scaling = {facts.ROPE_SCALING: Fact(facts.scaling(kind, factor), "rotary_scaling_type")}
        trained = stated("original_max_position_embeddings", 0)
        if kind == "llama3" and {facts.HIDDEN, facts.HEADS} <= known.keys():
            size = stated("rotary_dim", 0) or stated("head_dim", known[facts.HIDDEN].value // known[facts.HEADS].value)
            low = stated("rotary_low_freq_factor", 1)
            high = stated("rotary_high_freq_factor", 4)
            factors = rope.llama3_factors(stated("rotary_base", 1e4), int(size), factor, low, high, trained)
            fields = "rotary_scaling_factor, rotary_low_freq_factor, rotary_high_freq_factor, "
            scaling[facts.ROPE_FACTORS] = rope.table(factors, fields + "original_max_position_embeddings")
        elif kind == "longrope":
            scaling[facts.ROPE_CONTEXT] = Fact(int(trained), "original_max_position_embeddings")
            for name, length in ((facts.ROPE_FACTORS, "short"), (facts.ROPE_LONG_FACTORS, "long")):
                field = f"rotary_scaling_{length}_factor"
                stored = self._aliases.get(f"{scope}/{field}", f"{scope}/{field}")
                if stored in self.variables:
                    scaling[name] = rope.table(self.values(stored), field, EPSILON[self.variables[stored].dtype])
        return scaling

    def _has(self, name: str) -> bool:
        return name in self.variables or name in self._aliases

    def _scalar(self, name: str) -> float | None:
        return float(self.values(self._aliases.get(name, name)).item()) if self._has(name) else None

    def _read_index(self, file: BinaryIO) -> str:
        """Read the variables and their aliases, and return the name of the model's spec."""

        def numbers(layout: str) -> tuple[int, ...]:
            return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))

        def string() -> str:
            [length] = numbers("H")
            return bytes(numbers(f"{length}B"))[:-1].decode()  # it ends in a NUL

        [version] = numbers("I")
        if not 4 <= version < 100:
            raise UsageError(f"{self.file} is not a CTranslate2 model, or is one from before CTranslate2 1.11.")
        spec = string()
        _revision, variable_count = numbers("II")
        for _ in range(variable_count):
            name = string()
            [rank] = numbers("B")
            shape = numbers(f"{rank}I")
            dtype, size = numbers("BI")
            self.variables[name] = Variable(shape, DTYPES[dtype], file.tell(), size)
            file.seek(size, 1)
        [alias_count] = numbers("I")
        for _ in range(alias_count):
            alias = string()
            self._aliases[alias] = string()
        return spec

    def _vocabulary(self, side: str) -> list[str]:
        stems = ("shared_vocabulary", f"{side}_vocabulary") if self.encoder_decoder else ("vocabulary",)
        for stem in stems:
            as_json = self.path / f"{stem}.json"
            as_text = self.path / f"{stem}.txt"
            if as_json.is_file():
                return list(_json(as_json, list))
            if as_text.is_file():
                text = as_text.read_bytes().decode(errors="replace")
                ending = "\r\n" if text.count("\r\n") == text.count("\n") else "\n"  # a token may end in a CR
                return text.removesuffix(ending).split(ending)
        raise UsageError(f"{self.path} has no {side} vocabulary: {stem}.json is missing.")


def _json(path: Path, kind: type) -> Any:
    try:
        value = parse(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} ({first_line(error)}).") from error
    if not isinstance(value, kind):
        raise UsageError(f"{path} is not a file of a CTranslate2 model.")
    return value
