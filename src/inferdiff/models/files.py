"""Resolve a model's name: a folder, a hub id or ``tiny:<model_type>[@seed]``."""

from __future__ import annotations

import difflib
import hashlib
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors import safe_open
from transformers.models.auto import modeling_auto

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.paths import user_path
from inferdiff.models import generation, hub, tiny_chat, weights
from inferdiff.models.artifact import Artifact, coarser, same_values
from inferdiff.models.chat_spec import ChatSpec
from inferdiff.models.checkpoint_facts import arithmetic_of_both, checkpoint_facts, ends_of_generate
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.classes import auto_class, config_in, has_own_class, reads_images, unquantized_config_in
from inferdiff.models.facts import END_TOKENS, Fact, Facts
from inferdiff.models.kinds import KINDS
from inferdiff.models.packed.layout import quantization_of
from inferdiff.models.remote_code import ignored_code, is_trusted
from inferdiff.models.rounding import Rounded
from inferdiff.models.safetensor_files import has_weights, weight_files
from inferdiff.models.text import CheckpointText, Text, has_tokenizer
from inferdiff.models.tiny import LLAMAS, write_tiny
from inferdiff.models.tiny_config import MODEL_TYPES
from inferdiff.models.weight_source import WeightSource, pieces_of

_SAFETENSORS = "model*.safetensors"
_PICKLES = "pytorch_model*.bin"
_WEIGHTS = (_SAFETENSORS, _PICKLES)


@dataclass
class ModelFiles(Artifact):
    """A checkpoint of transformers."""

    name: str
    folder: Path
    parameters: int = 0
    on_hub: bool = False

    def __post_init__(self) -> None:
        self.path = self.folder

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in weight_files(self.folder))

    @property
    def is_a_bare_config(self) -> bool:
        """Whether it has no unquantized weights to give. Those of a model on the hub come when they are needed."""
        return quantization_of(self.folder) is not None or not (self.on_hub or has_weights(self.folder))

    def as_checkpoint(self) -> ModelFiles:
        return self

    def facts(self, text: Text | None = None) -> Facts:
        """Its facts. Converters also take the special tokens from its tokenizer, which ``text`` holds."""
        return checkpoint_facts(self.folder, getattr(text, "tokenizer", None))

    def facts_beside_files(self, original: Path) -> dict[str, tuple[Fact, Fact]]:
        if not self.parameters or not (original / "config.json").is_file():
            return {}
        ends = ends_of_generate(original), ends_of_generate(self.folder)
        settings = generation.compared(original, self.folder)
        return {END_TOKENS: ends} | arithmetic_of_both(original, self.folder) | settings

    def text(self) -> Text:
        return CheckpointText(self.name, self.folder) if has_tokenizer(self.folder) else Text()

    def chat_spec(self) -> ChatSpec | None:
        text = self.text()
        if not isinstance(text, CheckpointText):
            return None
        file = self.folder / "tokenizer.json"
        if not file.is_file():
            return ChatSpec(text.tokenizer, self.generation)
        exact = tokenizers.Tokenizer.from_file(str(file))
        exact.no_truncation()
        exact.no_padding()
        return ChatSpec(text.tokenizer, self.generation, lambda part: exact.encode(part, add_special_tokens=False).ids)

    @cached_property
    def generation(self) -> dict[str, Any]:
        return generation.settings_in(self.folder)

    def weights(self, original: Path | None, dtype: str) -> WeightSource:
        if original is None or original.absolute() == self.folder.absolute():
            return checkpoint_source(original or self.folder)
        return Rounded(original, weights.stored_dtype(self.folder))

    def compare_tensors(self, original: Artifact) -> Iterator[tuple[str, bool]]:
        """Whether each tensor is the original's. A tied one comes under each name, as only one side may tie it."""
        dtype = coarser(weights.stored_dtype(self.folder), weights.stored_dtype(original.path))
        own, true = map(checkpoint_source, (self.folder, original.path))
        own_tensors, true_tensors = (source.model.state_dict() for source in (own, true))

        def is_same(name: str) -> bool:
            shape = own_tensors[name].shape
            return shape == true_tensors[name].shape and all(
                same_values(own.read(name, rows).float().numpy(), true.read(name, rows).float().numpy(), dtype)
                for rows in pieces_of(shape)
            )

        return ((name, is_same(name)) for name in own.names if name in true.names)

    @cached_property
    def encoder_decoder(self) -> bool:
        return bool(config_in(self.folder).is_encoder_decoder)

    @cached_property
    def parts_beside_text(self) -> str:
        """The parts of the model that a prompt of text does not run, in words."""
        config = config_in(self.folder)
        has_vision = reads_images(config) or getattr(config, "vision_config", None)
        parts = {"vision tower": has_vision, "audio encoder": getattr(config, "audio_config", None)}
        return " and ".join(name for name, is_there in parts.items() if is_there)

    @cached_property
    def set_aside(self) -> str | None:
        """Its generation settings that no check applies."""
        return generation.set_aside(self.folder)

    def remote_code(self, *, generates: bool) -> str | None:
        return ignored_code(self.name, self.folder, generates=generates)

    def require_plain_weights(self) -> None:
        """Fetch the weights. Raises ``UsageError`` if they are missing, quantized, or too large for the disk."""
        if quantization_of(self.folder) is not None:
            raise UsageError(f"those of {self.name} are quantized themselves.")
        if shortage := self.shortage_of_disk():
            raise UsageError(shortage)
        self.fetch_weights()

    def shortage_of_disk(self) -> str | None:
        """Why the disk cannot hold the weights that are yet to be downloaded, if it cannot."""
        least = 2 * self.parameters
        free = shutil.disk_usage(self.folder).free
        if self.on_hub and not has_weights(self.folder) and least > free:
            return f"{self.name} takes {least / 1e9:,.1f} GB or more, and {free / 1e9:,.1f} GB are free."
        return None

    def fetch_weights(self, patterns: Sequence[str] = _WEIGHTS) -> None:
        for pattern in patterns:
            if self.on_hub:
                self.path = self.folder = hub.download(self.name, [pattern])
            if any(self.folder.glob(pattern)):
                return
        raise UsageError(f"{self.name} has no weights: found no {' and no '.join(patterns)}.")

    @cached_property
    def weights_hash(self) -> str:
        """A hash of the tensors, whatever shards they are in. It leaves out the config on purpose."""
        digests = {}
        for path in self.folder.glob(_SAFETENSORS):
            with safe_open(path, framework="pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (not a dict)
                    data = tensors.get_tensor(key).reshape(-1).view(torch.uint8).numpy()
                    digests[key] = hashlib.sha256(data).hexdigest()
        if not digests:
            for path in self.folder.glob(_PICKLES):
                with path.open("rb") as file:
                    digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
        listing = "".join(f"{key} {digests[key]}\n" for key in sorted(digests))
        return hashlib.sha256(listing.encode()).hexdigest()


def resolve(name: str, scratch: Path, *, generates: bool = True) -> ModelFiles:
    """Find a model and read its config. A tiny model is written under ``scratch``.

    Unless it ``generates``, any folder with a config or a tokenizer will do, and it may count no parameters.
    """
    path = user_path(name)
    on_hub = False
    if name.startswith("tiny:"):
        folder = _tiny(name, scratch)
    elif name and path.is_dir():
        folder = path
    elif not hub.CHECKPOINT.fullmatch(name):
        raise UsageError(f"There is no folder or file {name!r}. {KINDS}.")
    else:
        patterns = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja"]
        if is_trusted():
            patterns.append("*.py")
        folder = hub.download(name, patterns, advice=f"{KINDS}.")
        on_hub = True
    remote = ignored_code(name, folder, generates=generates)
    generation.require_readable(name, folder)
    try:
        parameters = _count_parameters(name, folder)
    except UsageError as error:
        if generates and remote:
            raise UsageError(f"{error} {remote}") from error
        if generates or not any(folder.glob("tokenizer*.json")):
            raise
        parameters = 0
    return ModelFiles(name, folder, parameters, on_hub)


def _tiny(name: str, scratch: Path) -> Path:
    if name == f"tiny:{tiny_chat.NAME}":
        tiny_chat.write_tiny_chat(scratch / tiny_chat.NAME)
        return scratch / tiny_chat.NAME
    match = re.fullmatch(r"tiny:([\w-]+)(?:@(\d+))?", name)
    if not match or match[1] not in (*MODEL_TYPES, *LLAMAS):
        close = difflib.get_close_matches(name.removeprefix("tiny:").lower(), (*MODEL_TYPES, *LLAMAS), n=1)
        advice = f"Did you mean tiny:{close[0]}?" if close else "Try tiny:llama, or tiny:llama@1 for other weights."
        raise UsageError(f"{name} names no text-generating model type of transformers. {advice}")
    model_type = match[1]
    seed = int(match[2] or 0)
    folder = scratch / f"{model_type}@{seed}"
    try:
        write_tiny(model_type, seed, folder)
    except Exception as error:
        raise UsageError(
            f"inferdiff cannot build {name} ({first_line(error)}). This says nothing about the engine: "
            "check a real checkpoint of this architecture instead."
        ) from error
    return folder


def _count_parameters(name: str, folder: Path) -> int:
    if not (folder / "config.json").is_file() and (folder / "adapter_config.json").is_file():
        raise UsageError(f"{name} is a LoRA adapter. Name its base model, and add --lora with the adapter's folder.")
    if not (folder / "config.json").is_file():
        raise UsageError(f"{name} has no config.json. {KINDS}.")
    try:
        config = unquantized_config_in(folder)
    except Exception as error:
        raise UsageError(f"Cannot read the config.json of {name} ({first_line(error)}).") from error
    auto = auto_class(config)
    if not has_own_class(config) and (type(config) not in auto._model_mapping or _is_encoder_only(config)):
        raise UsageError(
            f"{name} is a {config.model_type} model that does not generate text from text. "
            "--suite tokenization checks its tokenizer alone."
        )
    try:
        with torch.device("meta"):
            return int(auto.from_config(config, trust_remote_code=is_trusted()).num_parameters())
    except Exception as error:
        raise UsageError(f"The config.json of {name} describes no valid model ({first_line(error)}).") from error


def _is_encoder_only(config: Any) -> bool:
    masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return masked and not decodes
