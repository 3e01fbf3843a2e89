"""The files behind one model's name: the candidate, and the original that it is compared with."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from inferdiff.checks.memo import Memo
from inferdiff.core.errors import Crash, NotRun, UsageError
from inferdiff.engines import registry
from inferdiff.engines.mixins import Converts, Find, HasNoFiles, OwnsFormat, ReadsOwnText
from inferdiff.engines.plugin import EnginePlugin
from inferdiff.models import facts
from inferdiff.models.artifact import Artifact
from inferdiff.models.facts import Facts
from inferdiff.models.kinds import Name
from inferdiff.models.schemes import split_name
from inferdiff.models.text import Text, has_tokenizer

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles

_UNCONFIRMED = (
    "The reference reads the file's own weights, by a config and by inferdiff's table of layouts. "
    "To confirm all three, run `inferdiff compare ORIGINAL FILE` with the original's weights."
)


class Sources:
    def __init__(
        self,
        model: str,
        plugin: EnginePlugin,
        reference: str | None,
        find: Find,
        *,
        runs_weights: bool,
        merged_adapter: Path | None = None,
    ) -> None:
        """With a ``merged_adapter``, the original gets that LoRA adapter merged in."""
        self.merged_adapter = merged_adapter
        self.name = model
        given, self._scheme = split_name(model)
        original = reference
        if isinstance(plugin, HasNoFiles):
            original = plugin.original_for(given)
            given = plugin.files_for(given, reference)
        owns_it = isinstance(plugin, OwnsFormat) and plugin.owns(Name(given))
        self._owner = cast(OwnsFormat, plugin) if owns_it else registry.owner_of(given)
        self.given = self._owner.open(Name(given), find)
        """The files as the user has named them, before any conversion."""
        if original is None and self._owner is registry.DEFAULT:
            original = given
        self.original = None if original is None else find(original)
        is_a_bare_config = self.original and self.original.is_a_bare_config and self.given.needs_only_a_config
        self.has_its_own_text = not self.original or bool(is_a_bare_config and not has_tokenizer(self.original.folder))
        """Whether prompts are encoded by the candidate's tokenizer, for want of the original's."""
        if self.original and not self.has_its_own_text:
            self.text = self.original.text()
        elif isinstance(plugin, ReadsOwnText):
            self.text = Text()  # encodes nothing, since the engine is not loaded yet
        else:
            self.text = self.given.text()
        self.parameters = (self.original or self.given).parameters
        self._converted = Memo()
        if isinstance(plugin, HasNoFiles):
            plugin.check_files(self.given, reference)
        if self.original and self.original is not self.given and runs_weights:
            self._require_one_model(self.original)

    @property
    def checkpoint(self) -> ModelFiles | None:
        """The original, or else the given files if transformers reads their config."""
        return self.original or self.given.as_checkpoint()

    @cached_property
    def model_type(self) -> str | None:
        """The architecture, as transformers names it."""
        files = self.checkpoint
        if not files or not files.parameters:
            return None
        return str(json.loads((files.folder / "config.json").read_bytes())["model_type"])

    def fetch_weights(self) -> None:
        """Download what every check needs. An original's weights may be left to the checks that compare with them."""
        if self.original and (self.merged_adapter or not self.given.needs_only_a_config):
            self.original.fetch_weights()
        elif self.original and self.given.reads_original_weights(self.original.folder):
            with contextlib.suppress(NotRun):  # the candidate's own weights then serve, if they can
                self.require_original_weights()
        self.given.fetch_weights()
        if self.merged_adapter and self.original:
            from inferdiff.models import merges  # late: it imports torch

            unquantized = self.given.as_checkpoint() if self._owner is registry.DEFAULT else None
            self.original = merges.merged(self.original, self.merged_adapter, unquantized)

    def candidate(self, plugin: EnginePlugin, device: str, dtype: str, python: str | None) -> Artifact:
        """The files that the engine runs, converted or quantized if they need to be."""
        checkpoint = self.given.as_checkpoint()
        if checkpoint and self._scheme:
            maker = registry.maker_of(self._scheme)
            makers_python = python if maker is plugin else None
            quantize = partial(maker.quantize, checkpoint, self._scheme, device, makers_python)
            return self._made_once(self._scheme, checkpoint, quantize)
        if checkpoint and isinstance(plugin, Converts):
            key = (plugin.name, dtype if plugin.converts_each_dtype else None)
            return self._made_once(key, checkpoint, partial(plugin.convert, checkpoint, dtype))
        return self.given

    def _made_once(self, key: Hashable, checkpoint: ModelFiles, make: Callable[[], Artifact]) -> Artifact:
        """A crash while files are made is no finding, since the engine under test has not run yet."""

        def fetch_and_make() -> Artifact:
            checkpoint.fetch_weights()
            try:
                return make()
            except Crash as crash:
                raise NotRun(f"quantizing failed: {crash.reason}") from crash

        return self._converted.get(key, fetch_and_make)

    def require_original(self) -> ModelFiles:
        if self.original is None:
            raise NotRun("there is no original to compare with: run `inferdiff compare ORIGINAL FILE`")
        return self.original

    def require_original_weights(self) -> ModelFiles:
        """The original, with its weights on this machine."""
        original = self.require_original()

        def fetch() -> None:
            try:
                original.require_plain_weights()
            except UsageError as error:
                raise NotRun(f"this needs the original's weights, but {str(error).rstrip('.')}") from error

        if self.given.needs_only_a_config:
            self._converted.get("the original's weights", fetch)
        return original

    def caveat(self, *, compares: bool) -> str | None:
        """What the reference takes on trust. ``compares`` is whether the run has the check of the tensors."""
        if not self.given.needs_only_a_config:
            return None
        original = self.original
        has_weights = original and not original.is_a_bare_config and not original.shortage_of_disk()
        return None if compares and has_weights else _UNCONFIRMED

    def facts(self, files: Artifact) -> Facts:
        """The metadata of the candidate or of the original, under names that all formats share."""
        if not self.original or files is not self.original:
            return files.facts()
        stated = self.original.facts(self.text)
        if self.has_its_own_text and (size := stated.get(facts.VOCABULARY)):
            stated[facts.VOCABULARY] = replace(size, also=range(size.value))  # only a tokenizer tells what is padding
        return stated

    def differences(self, candidate: Artifact) -> list[str]:
        """The names of the facts in which the candidate differs from its original."""
        if self.original is None or self.original is candidate:
            return []
        return facts.differences(self.facts(self.original), self.facts(candidate))

    def trimmed_vocabulary(self, candidate: Artifact) -> int | None:
        """The size of the candidate's vocabulary, if it is below the original's."""
        own = self.facts(candidate).get(facts.VOCABULARY)
        originals = self.facts(self.original).get(facts.VOCABULARY) if self.original else None
        return own.value if own and originals and own.value < originals.value else None

    def context(self, candidate: Artifact) -> int | None:
        """The most tokens that the model takes, as the original says, or else the candidate."""
        for files in filter(None, (self.original, candidate)):
            if context := self.facts(files).get(facts.CONTEXT):
                return cast(int, context.value)
        return None

    def _require_one_model(self, original: ModelFiles) -> None:
        expected = self.facts(original)
        actual = self.facts(self.given)
        differing = [name for name in facts.differences(expected, actual) if name in facts.IDENTITY]
        if not differing:
            return
        listed = "; ".join(f"{name} {expected[name]} against {actual[name]}" for name in differing)
        message = f"{original.name} and {self.name} are different models: {listed}."
        if self.given.has_tokenizer:
            message += " --suite tokenization compares their tokenizers alone."
        raise UsageError(message)
