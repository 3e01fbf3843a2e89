"""The model under test in one engine, device and dtype. Each part is loaded when a check first needs it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from inferdiff import cache
from inferdiff.checks import blame
from inferdiff.checks.comparison import Comparison
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.sources import Sources
from inferdiff.core.budget import SMALL
from inferdiff.core.errors import Crash, Finding, NotApplicable, NotRun
from inferdiff.core.interfaces import Engine, EngineInfo, Reference, Tokenizer
from inferdiff.core.options import Options
from inferdiff.core.questions import LEFT_OUT, SET_ASIDE, SKIPPED
from inferdiff.core.recorder import Recorder
from inferdiff.core.target import ANY_DTYPE, Target
from inferdiff.core.trace import Forced, Trace
from inferdiff.engines.hosts import Host
from inferdiff.engines.plugin import CHECKPOINT, FOLDER_TOKENIZER, Load, Pairing
from inferdiff.engines.transformers.tokenizer import AutoTokenizerSide, FolderTokenizer
from inferdiff.inputs.effort import Effort, effort_for
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.inputs.tokens import Inputs
from inferdiff.judge.floor import distance
from inferdiff.models import conversion, facts, memory
from inferdiff.models.artifact import Artifact
from inferdiff.models.files import has_tokenizer
from inferdiff.models.lora import Lora, write_random
from inferdiff.models.text import Text
from inferdiff.reference.truth import TransformersReference

T = TypeVar("T")


@dataclass(frozen=True)
class _Running:
    recorder: Recorder
    reference: Reference | None
    """A server may have none."""
    inputs: Inputs


def _once(load: Callable[[Subject], T]) -> Callable[[Subject], T]:
    return functools.wraps(load)(lambda subject: subject.part(load.__name__, lambda: load(subject)))


class Subject:
    def __init__(
        self, target: Target, pairing: Pairing, options: Options, sources: Sources, prompts: list[PromptEntry] | None
    ) -> None:
        self.target = target
        self.pairing = pairing
        self.plugin = pairing.plugin
        self.options = options
        self.sources = sources
        self.prompts = prompts
        self.dtype = target.dtype if target.dtype != ANY_DTYPE else (*pairing.dtypes, "float32")[0]
        self.effort = effort_of(pairing, options, sources.parameters, target.device, self.dtype)
        self.shared: dict[object, Any] = {}
        """Outlives the subject."""
        self.peers: Callable[[], list[Subject]] = list
        """Makes subjects of the other quantizations of the same original."""
        self._parts: dict[str, Any] = {}
        self._hosts: list[Host] = []
        self.host = self.new_host(options.python)

    def new_host(self, python: str | None) -> Host:
        self._hosts.append(self.plugin.host(python, self.options.timeout, self.target.device))
        return self._hosts[-1]

    def part(self, name: str, load: Callable[[], T]) -> T:
        """Remembers what ``load`` gives, or why it gives nothing. So a crash while loading is one result, not many."""
        if name not in self._parts:
            try:
                self._parts[name] = load()
            except NotRun as reason:
                self._parts[name] = type(reason)(str(reason))
            except Crash:
                self._parts[name] = NotRun("the engine crashed while loading the model")
                raise
        if isinstance(found := self._parts[name], NotRun):
            raise type(found)(str(found))
        part: T = found
        return part

    def in_dtype(self, dtype: str) -> Subject:
        """The same model beside this one, in the same worker."""

        def make() -> Subject:
            other = Subject(replace(self.target, dtype=dtype), self.pairing, self.options, self.sources, self.prompts)
            other.host, other._hosts = self.host, self._hosts
            return other

        return self.part(f"in {dtype}", make)

    def close(self) -> None:
        self._parts.clear()
        for host in self._hosts:
            host.close()

    @property
    @_once
    def release(self) -> str | None:
        """The engine's version, if it runs in a worker. Raises ``NotRun`` if it is missing."""
        return self.plugin.release(self.host, self.options)

    @property
    def candidate(self) -> Artifact:
        with self.host.explaining():
            return self.sources.candidate(self.plugin, self.target.device, self.dtype, self.options.python)

    @property
    @_once
    def tokenizer(self) -> Tokenizer:
        """The engine's own, which no model check uses unless the file has no original."""
        if FOLDER_TOKENIZER not in self.pairing.offers:
            return self.plugin.load_tokenizer(self._load)
        if not has_tokenizer(self.sources.given.path):
            raise NotApplicable("the folder has no tokenizer")
        return self.tokenizer_in(self.sources.given.path)

    def tokenizer_in(self, folder: Path) -> Tokenizer:
        """As the folder's users get it, in the release under test if that is the engine."""
        factory = f"{FolderTokenizer.__module__}:{FolderTokenizer.__name__}"
        in_a_worker = self.plugin.is_the_original and self.options.python
        return cast(Tokenizer, self.host.build(factory, folder.absolute()) if in_a_worker else FolderTokenizer(folder))

    @property
    @_once
    def auto_tokenizer(self) -> Any:
        """transformers' reading of the original's tokenizer, in the release under test if that is the engine."""
        folder = self.sources.require_original().folder.absolute()
        in_a_worker = self.plugin.is_the_original and self.options.python
        return self.host.build(self.plugin.tokenizer, folder) if in_a_worker else AutoTokenizerSide(folder)

    @property
    @_once
    def text(self) -> Text:
        own = None if self.sources.original else self.plugin.own_text(self.candidate, lambda: self.tokenizer)
        return own or self.sources.text

    @property
    @_once
    def differences(self) -> list[str]:
        """The metadata in which the candidate differs from its original."""
        original = self.sources.original
        if original is None or original is self.candidate:
            return []
        return facts.differences(self.sources.facts(original), self.sources.facts(self.candidate))

    @property
    def trimmed_vocabulary(self) -> int | None:
        """The candidate's size, if it is below the original's."""
        sides = filter(None, (self.candidate, self.sources.original))
        sizes = [fact.value for side in sides if (fact := self.sources.facts(side).get(facts.VOCABULARY))]
        return sizes[0] if len(sizes) == 2 and sizes[0] < sizes[1] else None

    @property
    def context(self) -> int | None:
        sides = filter(None, (self.sources.original, self.candidate))
        return next((fact.value for side in sides if (fact := self.sources.facts(side).get(facts.CONTEXT))), None)

    @property
    def caveat(self) -> str | None:
        runs = self.target.dtype != ANY_DTYPE and not self.plugin.is_the_original
        return self.bare_engine.info.caveat if runs else None

    @property
    @_once
    def bare_engine(self) -> Engine:
        """The engine without a reference beside it."""
        if reason := too_large(self.sources, self.pairing, self.target.device, self.dtype):
            raise NotRun(f"the model is too large: {reason}")
        if facts.VOCABULARY in self.differences:
            raise NotRun("the two vocabularies differ in size, so the logits cannot be compared")
        return self.plugin.load_engine(self._load)

    @property
    def engine(self) -> Engine:
        return cast(Engine, self.recorder)

    @property
    def recorder(self) -> Recorder:
        return self._running().recorder

    @property
    def reference(self) -> Reference:
        if (reference := self._running().reference) is None:
            raise NotRun(f"there is no reference: {self.candidate.lacks_reference}")
        return reference

    @property
    def inputs(self) -> Inputs:
        return self._running().inputs

    @_once
    def _running(self) -> _Running:
        engine = self.bare_engine
        reference = None if self.candidate.lacks_reference else self.load_reference()
        if not self.plugin.is_the_original:
            engine.info = _informed(engine.info, getattr(reference, "info", None))
        inputs = Inputs(engine.info, self.text, self.effort, self.options.seed, self.prompts)
        if reference is not None:
            require_attention_to_input(reference, inputs)
        return _Running(Recorder(engine), reference, inputs)

    @property
    def _load(self) -> Load:
        where = self.target.device, self.dtype, self.options, self.host
        return Load(self.candidate, self.sources.original, *where, lambda: self.lora)

    @property
    @_once
    def lora(self) -> Lora | None:
        """The user's adapter or a random one, if the run checks any."""
        if "lora" not in self.pairing.offers:
            return None
        if self.options.lora:
            return Lora(self.options.lora)
        original = self.sources.require_original()
        return Lora(conversion.derived(original, "lora", functools.partial(write_random, original.folder)))

    @property
    @_once
    def merged_reference(self) -> Reference:
        return self.load_reference(self.lora)

    def load_reference(self, lora: Lora | None = None) -> Reference:
        """The original's model, with its weights as the candidate should hold them, and any adapter merged in."""
        load, plugin = self._load, self.plugin
        if (own := plugin.own_reference(load, lambda: self.new_host(None))) is not None:
            return own
        dtype = plugin.reference_dtype(load.dtype, load.artifact)
        placement = memory.reference_placement(self.sources.parameters, load.device, dtype)
        folder = load.original.folder.absolute() if load.original else load.artifact.dequantized(dtype)
        weights = plugin.held_weights(load)
        weights = lora.merged(folder, dict(weights)) if lora else weights
        if not (plugin.is_the_original and self.options.python):
            store = None if self.sources.parameters < SMALL else cache.passes()
            placement |= {"input_limits": load.artifact.input_limits(folder), "vocabulary": self.trimmed_vocabulary}
            return TransformersReference(folder, load.device, dtype, **placement, weights=weights, store=store)
        # Of the same release as the engine, so that a finding is a fault of that release and not a change since.
        factory, held = "inferdiff.reference.truth:TransformersReference", list(weights)
        return self.host.build_reference(factory, folder, load.device, dtype, **placement, weights=held)


def too_large(sources: Sources, pairing: Pairing, device: str, dtype: str) -> str | None:
    """Only the engine must fit, since a reference can be offloaded. But inferdiff converts a model in memory."""
    plugin, parameters = pairing.plugin, sources.parameters
    if not plugin.is_local:
        return None
    converts = sources.original is None or (sources.given is sources.original and plugin.formats[0] != CHECKPOINT)
    if converts and (reason := memory.too_large(parameters, "cpu", plugin.reference_dtype(dtype, sources.given))):
        return reason
    return memory.too_large(parameters, device, plugin.size_dtype(dtype))


def effort_of(pairing: Pairing, options: Options, parameters: int, device: str, dtype: str) -> Effort:
    """A quantized model gets the lesser effort of a dtype beside float32: its floor is as high, and it is as slow.

    But only pooling sees below that floor, so it is left out only where float32 really runs.
    """
    planned = replace(options, dtypes=(*pairing.dtypes, *["float32"] * bool(pairing.quantized)))
    effort = effort_for(planned, parameters, device, dtype)
    if "float32" in pairing.dtypes:
        return effort
    return replace(effort, postponed=tuple(path for path in effort.postponed if path != "pooled"))


def _informed(info: EngineInfo, original: EngineInfo | None) -> EngineInfo:
    """Another engine's account of a model, with what only the original's config tells."""
    if original is None:
        return replace(info, lacks=info.lacks | {"rope_switch": "only an original says where RoPE changes"})
    return replace(
        info,
        end_tokens=original.end_tokens,
        rope_switch=original.rope_switch,
        most_keys=original.most_keys,
        attention_features=original.attention_features,
        vocabulary=min(info.vocabulary, original.vocabulary),
        context=min(filter(None, (info.context, original.context)), default=None),
        lacks=original.lacks | info.lacks,
    )


def require_attention_to_input(reference: Reference, inputs: Inputs) -> None:
    """A model that ignores its prompt agrees with itself on every path, which proves nothing."""
    size = inputs.vocabulary
    one, other = ((size // 2 + shift, size // 3 + shift, size // 4 + shift) for shift in (0, 1))
    logits = [reference.next_logits(prompt, [(size // 5,)], Forced(1))[0] for prompt in (one, other)]
    if np.isfinite(logits[0].max()) and distance(*logits)[0] <= 1e-6 * max(float(logits[0].max()), 1.0):
        raise NotRun("the model's output does not depend on its prompt, so no comparison could fail")


class Judge(Comparison):
    """The comparison of a run's subject, which is a check's ``judge``."""

    def __init__(self, subject: Subject, evidence: Evidence) -> None:
        super().__init__(subject, evidence)
        self.subject = subject
        if files := subject.sources.given.as_checkpoint() or subject.sources.original:
            runs = subject.target.dtype != ANY_DTYPE
            said = {SET_ASIDE: runs and files.set_aside, LEFT_OUT: files.remote_code(generates=runs)}
            evidence.details |= {name: text for name, text in said.items() if text}
            if runs and files.parts_beside_text:
                evidence.details[SKIPPED] = files.parts_beside_text
                evidence.note(f"Only the model's path for text is checked, without its {files.parts_beside_text}.")

    def explain(self, finding: Finding, trace: Trace) -> None:
        blame.of_scores(finding, self.subject, trace)
