"""Find what is wrong with a model before any check runs, and then hold one subject at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from inferdiff import cache
from inferdiff.checks.loading import too_large
from inferdiff.checks.run_state import RunState
from inferdiff.checks.sources import Sources
from inferdiff.checks.subject import Subject, effort_of
from inferdiff.checks.traffic import Sizes
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.scratch import Scratch
from inferdiff.core.target import Target
from inferdiff.engines import registry
from inferdiff.engines.mixins import RunsLocally, Serves
from inferdiff.engines.pairing import Pairing
from inferdiff.inputs import chat_templates, encoding
from inferdiff.inputs.prompts import read_prompt_file
from inferdiff.models import facts, memory, remote_code

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles


class Loader:
    """Checks are ordered so that each subject is loaded once."""

    def __init__(self, options: Options) -> None:
        self._options = options
        remote_code.trust(options.trust_remote_code)
        self._scratch = Scratch()
        cache.remove_unfinished()
        file = read_prompt_file(options.prompts) if options.prompts else None
        self._prompts = file.prompts if file else None
        self._notes: list[str | None] = [file.note] if file else []
        self._sources: dict[str, Sources] = {}
        self._subject: Subject | None = None
        self._run_state = RunState()
        self._find = functools.cache(self._resolve)

    def _resolve(self, name: str, runs: bool) -> ModelFiles:
        """Unless a model's weights are to run, a tokenizer is all that its checkpoint needs to have."""
        from inferdiff.models.files import resolve  # late: it imports torch

        return resolve(name, self._scratch.path, generates=runs)

    @property
    def prompts_note(self) -> str | None:
        """What was read of the user's prompts, and what the models that are prepared do not get to see of them."""
        return " ".join(dict.fromkeys(filter(None, self._notes))) or None

    def prepare(self, pairing: Pairing, device: str, *, runs_weights: bool) -> Sources:
        """Fetch a model, unless it cannot be checked."""
        model, options = pairing.model, self._options
        if model in self._sources:
            return self._sources[model]
        find = functools.partial(self._find, runs=runs_weights)
        adapter = options.lora if "merged" in pairing.offers else None
        sources = Sources(
            model, pairing.plugin, options.reference, find, runs_weights=runs_weights, merged_adapter=adapter
        )
        reads = sources.text.can_encode or (sources.given.has_tokenizer and isinstance(pairing.plugin, RunsLocally))
        if not reads and (texts := [*filter(None, [options.prompts]), *options.parallel]):
            if sources.given.has_tokenizer:
                raise UsageError(f"inferdiff cannot rebuild the tokenizer of {sources.given.path} to read {texts[0]}.")
            raise UsageError(f"{model} has no tokenizer, so it cannot read {texts[0]}.")
        if runs_weights:
            # A dtype that the user named must fit. Of the default ones, the smallest is enough.
            dtypes = pairing.dtypes
            reasons = [too_large(sources, pairing.plugin, device, dtype) for dtype in dtypes]
            if reasons and (any if options.dtypes else all)(reasons):
                halved = " --dtype bfloat16 needs half of that." if options.dtypes and "float32" in dtypes else ""
                advice = " --suite tokenization needs no weights." if "tokenizer" in pairing.plugin.offers else halved
                raise UsageError(f"{model} is too large: {[*filter(None, reasons)][-1]}.{advice}")
            self._require_room(sources, pairing, device)
            if not options.records:
                sources.fetch_weights()
            self._notes.append(chat_templates.losses(model, sources.text, self._prompts or ()))
        self._sources[model] = sources
        return sources

    def _require_room(self, sources: Sources, pairing: Pairing, device: str) -> None:
        """Refuse a prompt past the checkpoint's context. An engine with a shorter one of its own does once loaded."""
        files = sources.checkpoint
        if not self._prompts or not files or not sources.text.can_encode:
            return
        if context := registry.DEFAULT.context_of(files.folder):
            efforts = (effort_of(pairing, self._options, sources.parameters, device, dtype) for dtype in pairing.dtypes)
            room = context - max((effort.new_tokens for effort in efforts), default=0)
            for prompt in self._prompts:
                encoding.encode(sources.text, prompt, context, room)

    def sizes(self, target: Target, pairing: Pairing) -> Sizes:
        """The sizes that bound what the checks send to the server of a model that has been prepared."""
        sources = self._sources[pairing.model]
        effort = effort_of(pairing, self._options, sources.parameters, target.device, target.dtype)
        own = sources.facts(sources.original or sources.given).get(facts.CONTEXT)
        served = pairing.plugin.server_context() if isinstance(pairing.plugin, Serves) else None
        context = served or (own.value if own else None)
        sizes = Sizes.of(effort, self._options.profile, sources.text, self._prompts, context)
        return dataclasses.replace(sizes, minutes=self._options.minutes, has_a_command=bool(self._options.command))

    def load(self, target: Target, pairing: Pairing, peers: Mapping[Target, Pairing], *, runs_weights: bool) -> Subject:
        """``peers`` are the quantized models whose loss the run measures."""
        if self._subject is None or self._subject.target != target:
            self._release()
            sources = self.prepare(pairing, target.device, runs_weights=runs_weights)
            others = functools.partial(self._other_quantizations, target, sources, peers)
            self._subject = Subject(target, pairing, self._options, sources, self._prompts, self._run_state, others)
        return self._subject

    def _other_quantizations(self, target: Target, sources: Sources, peers: Mapping[Target, Pairing]) -> list[Subject]:
        """New subjects for the peers that have the same original and device as the target."""
        subjects = []
        for peer, pairing in peers.items():
            if peer == target or peer.device != target.device:
                continue
            peers_sources = self.prepare(pairing, peer.device, runs_weights=True)
            if peers_sources.original is sources.original:
                subjects.append(Subject(peer, pairing, self._options, peers_sources, self._prompts))
        return subjects

    def close(self) -> None:
        if self._subject:
            self._subject.close()
        self._subject = None
        self._scratch.remove()
        remote_code.trust(False)

    def _release(self) -> None:
        if self._subject:
            self._subject.close()
            if self._subject.sources.parameters > 1_000_000:
                memory.give_back()
        self._subject = None
