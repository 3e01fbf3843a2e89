"""The model under test in one engine, device and dtype. Each part is loaded when a check first needs it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from inferdiff.checks import loading
from inferdiff.checks.memo import Memo
from inferdiff.checks.run_state import RunState
from inferdiff.checks.sources import Sources
from inferdiff.core.calls import Call
from inferdiff.core.deferral import Deferral
from inferdiff.core.errors import NotApplicable, NotRun, Postponed
from inferdiff.core.interfaces import Engine, Reference, Tokenizer
from inferdiff.core.loaded_config import LoadedConfig
from inferdiff.core.options import Options
from inferdiff.core.recorder import Recorder
from inferdiff.core.tape import Tape
from inferdiff.core.target import ANY_DTYPE, Target
from inferdiff.engines import registry
from inferdiff.engines.capabilities import FOLDER_TOKENIZER
from inferdiff.engines.commands import Commands
from inferdiff.engines.hosts import Host
from inferdiff.engines.mixins import HasTokenizer, ReadsOwnText, Replays, RunsOriginals, StartsServer
from inferdiff.engines.pairing import Pairing
from inferdiff.engines.plugin import Load
from inferdiff.inputs.effort import Effort, effort_for, without_a_model
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.inputs.tokens import Inputs
from inferdiff.models import conversion, facts
from inferdiff.models.artifact import Artifact
from inferdiff.models.text import Text, has_tokenizer
from inferdiff.worker.client import apply_to

if TYPE_CHECKING:
    from inferdiff.models.lora import Lora

T = TypeVar("T")


@dataclass(frozen=True)
class _ReferenceSide:
    """What is loaded beside the engine, for the checks that compare its output."""

    reference: Reference | None
    """A server may have none."""
    inputs: Inputs


def _once(load: Callable[[Subject], T]) -> Callable[[Subject], T]:
    """Runs a method only once for each subject."""
    return functools.wraps(load)(lambda subject: subject._parts.get(load.__name__, lambda: load(subject)))


class Subject:
    def __init__(
        self,
        target: Target,
        pairing: Pairing,
        options: Options,
        sources: Sources,
        prompts: list[PromptEntry] | None,
        run_state: RunState | None = None,
        other_quantizations: Callable[[], list[Subject]] = list,
    ) -> None:
        """``other_quantizations`` makes subjects of the run's other quantized models that have the same original."""
        self.target = target
        self.pairing = pairing
        self.plugin = pairing.plugin
        self.options = options
        self.sources = sources
        self.prompts = prompts
        self.dtype = target.dtype if target.dtype != ANY_DTYPE else (*pairing.dtypes, "float32")[0]
        self.effort = effort_of(pairing, options, sources.parameters, target.device, self.dtype)
        self.run_state = run_state or RunState()
        self.other_quantizations = other_quantizations
        self.memo = Memo(lambda: self.deferral.misses)
        """Where checks keep what is slow to make, for as long as this subject is loaded."""
        self.deferral = Deferral(limits_rounds=options.diagnose is None)
        self.tape: Tape | None = None
        """That of the current check, if the engine is a server."""
        self._parts = Memo()
        self._hosts: list[Host] = []
        self.host = self._new_host(options.python)

    def _new_host(self, python: str | None) -> Host:
        host = self.plugin.host(python, self.options.timeout, self.target.device)
        self._hosts.append(host)
        return host

    def in_dtype(self, dtype: str) -> Subject:
        """The same model in another dtype, loaded beside this one in the same worker."""

        def make() -> Subject:
            other = Subject(replace(self.target, dtype=dtype), self.pairing, self.options, self.sources, self.prompts)
            other.host = self.host
            other.deferral = self.deferral
            other._hosts = self._hosts
            return other

        return self._parts.get(f"in {dtype}", make)

    def close(self) -> None:
        self.deferral.forget()
        self.deferral = Deferral()
        self.memo.clear()
        self._parts.clear()
        for host in self._hosts:
            host.close()

    # The files

    @property
    def candidate(self) -> Artifact:
        """The files that the engine runs, converted or quantized if they need to be."""
        with self.host.explaining():
            return self.sources.candidate(self.plugin, self.target.device, self.dtype, self.options.python)

    @property
    @_once
    def differences(self) -> list[str]:
        """The names of the facts in which the candidate's metadata differs from its original's."""
        return self.sources.differences(self.candidate) if self.sources.original else []

    @property
    def loaded_config(self) -> LoadedConfig:
        """transformers' reading of the candidate's config.json."""
        return registry.DEFAULT.loaded_config(self.candidate.path.absolute(), self._host_of_transformers)

    @property
    def trimmed_vocabulary(self) -> int | None:
        return self.sources.trimmed_vocabulary(self.candidate)

    @property
    def context(self) -> int | None:
        return self.sources.context(self.candidate)

    @property
    @_once
    def lora(self) -> Lora | None:
        """The user's adapter or a random one, if the run checks any."""
        if "lora" not in self.pairing.offers:
            return None
        from inferdiff.models.lora import Lora, write_random  # late: it imports torch

        if self.options.lora:
            return Lora(self.options.lora)
        original = self.sources.require_original()
        return Lora(conversion.derived(original, "lora", functools.partial(write_random, original.folder)))

    # The tokenizers

    @property
    @_once
    def tokenizer(self) -> Tokenizer:
        """The engine's own, which no model check uses unless the file has no original."""
        if FOLDER_TOKENIZER in self.pairing.offers:
            if not has_tokenizer(self.sources.given.path):
                raise NotApplicable("the folder has no tokenizer")
            return self.tokenizer_in(self.sources.given.path)
        assert isinstance(self.plugin, HasTokenizer)
        return self.plugin.load_tokenizer(self._load)

    def tokenizer_in(self, folder: Path) -> Tokenizer:
        """The tokenizer that a folder's users get from transformers."""
        return registry.DEFAULT.folder_tokenizer(folder, self._host_of_transformers)

    @property
    @_once
    def auto_tokenizer(self) -> Any:
        """transformers' reading of the original's tokenizer."""
        folder = self.sources.require_original().folder.absolute()
        return registry.DEFAULT.auto_tokenizer(folder, self._host_of_transformers)

    @property
    def _host_of_transformers(self) -> Host | None:
        """The worker, if it holds a release of transformers that is under test."""
        return self.host if isinstance(self.plugin, RunsOriginals) and self.options.python else None

    @property
    @_once
    def text(self) -> Text:
        """What encodes the checks' prompts, and decodes outputs for a report."""
        if self.sources.has_its_own_text and isinstance(self.plugin, ReadsOwnText):
            return self.plugin.own_text(self.candidate, lambda: self.tokenizer) or self.sources.text
        return self.sources.text

    # The engine

    @property
    @_once
    def release(self) -> str | None:
        """The engine's version, if it runs in a worker. Raises ``NotRun`` if it is missing."""
        return self.plugin.release(self.host, self.options)

    @property
    def caveat(self) -> str | None:
        """A sentence that every result of this engine must carry."""
        if self.target.dtype == ANY_DTYPE or isinstance(self.plugin, RunsOriginals):
            return None
        sentences = self._adapter.info.caveat, self.sources.caveat(compares="own_weights" in self.pairing.offers)
        return " ".join(filter(None, sentences)) or None

    @property
    @_once
    def _adapter(self) -> Engine:
        """The engine itself. Checks reach it only through the recorder."""
        if reason := loading.too_large(self.sources, self.plugin, self.target.device, self.dtype):
            raise NotRun(f"the model is too large: {reason}")
        if facts.VOCABULARY in self.differences:
            raise NotRun("the two vocabularies differ in size, so the logits cannot be compared")
        return self.plugin.load_engine(self._load)

    @property
    @_once
    def recorder(self) -> Recorder:
        """The way to the engine. It loads no reference, so its ``info`` may lack what the original tells."""
        adapter = self._adapter  # this starts an engine's own server
        if self.commands:
            return Recorder(adapter, self.commands.note_answer, self._taped)
        return Recorder(adapter, taped=self._taped)

    def _taped(self, call: Call, send: Callable[[], Any]) -> Any:
        if self.tape is None or not (self.deferral.sweepers or self.tape.is_sealed):
            return send()
        return self.tape.answer(str(self.commands.running) if self.commands else "", call, send)

    @property
    def engine(self) -> Engine:
        """The recorder, once the reference is loaded beside it."""
        self._reference_side()
        return cast(Engine, self.recorder)

    @property
    def commands(self) -> Commands | None:
        """What starts the engine again with other flags, if it is a server that inferdiff has started."""
        return self.plugin.commands if isinstance(self.plugin, StartsServer) else None

    def forget_the_last_start(self) -> None:
        """Drop what is known of the engine's output, since the server is about to run another command."""
        self.recorder.forget_results()
        self.run_state.plain_decoding_agrees.pop(self.target, None)

    def until_answered(self, work: Callable[[], T]) -> T:
        """The outcome of work that calls the engine, with as few sweeps as it can do with. Others do not share them."""
        of_the_check = self.tape
        self.tape = tape = of_the_check and Tape()

        def from_the_start() -> T:
            if tape:
                tape.rewind()
            return work()

        try:
            return self.deferral.until_answered(from_the_start)
        finally:
            self.tape = of_the_check

    def apply_to_engine(self, function: str, *arguments: Any) -> Any:
        """For a diagnosis: call ``module:function`` of the engines on the adapter, in the process that holds it."""
        return apply_to(self._adapter, function, *arguments)

    @property
    def _load(self) -> Load:
        return Load(
            artifact=self.candidate,
            original=self.sources.original,
            device=self.target.device,
            dtype=self.dtype,
            options=self.options,
            host=self.host,
            lora=lambda: self.lora,
        )

    # The reference

    @property
    def reference(self) -> Reference:
        reference = self._reference_side().reference
        if reference is None:
            raise NotRun(f"there is no reference: {self.candidate.lacks_reference}")
        self._require_attention_to_input(self._reference_side())
        return reference

    def _require_attention_to_input(self, side: _ReferenceSide) -> None:
        """A streamed reference can tell this only after its first sweep, for which the check then waits."""
        if side.reference is not None:
            require = functools.partial(loading.require_attention_to_input, side.reference, side.inputs)
            with contextlib.suppress(Postponed):
                self._parts.get("attends to its input", require)

    @property
    @_once
    def merged_reference(self) -> Reference:
        """The reference with the run's LoRA adapter merged into its weights."""
        return self.load_reference(self.lora)

    def load_reference(self, lora: Lora | None = None) -> Reference:
        """A new reference, with any adapter merged into its weights."""
        return loading.load_reference(
            self.plugin, self._load, self.sources, lambda: self._new_host(None), lora, self.deferral
        )

    @property
    def inputs(self) -> Inputs:
        return self._reference_side().inputs

    @_once
    def _reference_side(self) -> _ReferenceSide:
        engine = self._adapter
        reference = None if self.candidate.lacks_reference else self.load_reference()
        if not isinstance(self.plugin, RunsOriginals):
            engine.info = loading.completed_info(engine.info, getattr(reference, "info", None))
        inputs = Inputs(engine.info, self.text, self.effort, self.options.seed, self.prompts)
        side = _ReferenceSide(reference, inputs)
        if not self.deferral.sweepers:
            self._require_attention_to_input(side)
        return side


def effort_of(pairing: Pairing, options: Options, parameters: int, device: str, dtype: str) -> Effort:
    """How much work the checks of one target do.

    A quantized model gets the lesser effort of a dtype beside float32: its floor is as high, and it is as slow.
    But only pooling sees below that floor, so it is left out only where float32 really runs.
    """
    if isinstance(pairing.plugin, Replays):
        return pairing.plugin.effort
    planned_dtypes = (*pairing.dtypes, "float32") if pairing.quantized else pairing.dtypes
    effort = effort_for(replace(options, dtypes=planned_dtypes), parameters, device, dtype)
    if "own_scores" in pairing.offers:
        effort = without_a_model(effort, options.profile)
    if "float32" in pairing.dtypes:
        return effort
    return replace(effort, postponed=tuple(path for path in effort.postponed if path != "pooled"))
