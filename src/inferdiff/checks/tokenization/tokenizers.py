"""The tokenizers that take part in a comparison, and the texts that they are compared on."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Subject
from inferdiff.checks.tokenization import predictions, samples
from inferdiff.checks.tokenization.samples import PACKAGED, Sample
from inferdiff.core.errors import Finding, NotApplicable, NotRun
from inferdiff.core.interfaces import Reference, Tokenizer
from inferdiff.core.results import ASKED_OF
from inferdiff.core.trace import Ints
from inferdiff.engines import registry
from inferdiff.engines.capabilities import FOLDER_TOKENIZER
from inferdiff.engines.mixins import RunsOriginals
from inferdiff.models.standard import FILE, Standard

Batched = Callable[[Sequence[Any]], list[Any]]
"""A method of a tokenizer that takes many texts, or many sequences of ids."""


@dataclass(frozen=True)
class Encoder:
    """A tokenizer's ``encode``, with the name that findings call it by."""

    name: str
    encode: Callable[[Sequence[str]], list[Ints]]


class Tokenizers:
    """The standard, which is the original's own tokenizer, and those that are held against it.

    The candidate's is its engine's, or else the one in its folder. Each is loaded when a check first needs it.
    """

    def __init__(self, subject: Subject, evidence: Evidence) -> None:
        self._subject = subject
        self._evidence = evidence
        self.original = subject.sources.require_original()
        self.original_text = subject.sources.text
        self.standard = subject.memo.get("standard", lambda: Standard(self.original, self.original_text))
        self.is_a_folder = FOLDER_TOKENIZER in subject.pairing.offers
        self.title = "AutoTokenizer on the candidate" if self.is_a_folder else subject.plugin.title
        """How findings name the candidate's tokenizer."""
        self.auto_is_the_engine = isinstance(subject.plugin, RunsOriginals)
        self._blames_the_folder = self.is_a_folder

    @property
    def candidate(self) -> Tokenizer:
        return self._subject.tokenizer

    @property
    def auto(self) -> Any:
        """transformers' reading of the original's tokenizer."""
        return self._subject.auto_tokenizer

    @property
    def context(self) -> int | None:
        return self._subject.context

    @property
    def original_as_loaded(self) -> Tokenizer | None:
        """For a folder, the original's tokenizer as the same library loads it.

        That library may itself depart from a tokenizer.json. A folder that gives what its original gives has no fault.
        """
        if not self.is_a_folder:
            return None
        return self._subject.memo.get("original as loaded", lambda: self._subject.tokenizer_in(self.original.folder))

    def model(self) -> Reference:
        """The original's weights, which show what other ids do to predictions."""
        device = self._subject.target.device
        cap = self._subject.options.memory
        return self._subject.memo.get("weights", lambda: predictions.load_model(self.original, device, cap))

    def candidate_encoder(self) -> Encoder:
        encode: Batched = self.candidate.encode
        if original := self.original_as_loaded:
            encode = self._unless_inherited(encode, original.encode, self.standard.encode)
        return Encoder(self.title, encode)

    def candidate_decoder(self, method: str) -> Batched:
        """The candidate's ``decode`` or ``stream``."""
        decode: Batched = getattr(self.candidate, method)
        if original := self.original_as_loaded:
            decode = self._unless_inherited(decode, original.decode, self.standard.decode)
        return decode

    def second_opinion_on_auto(self) -> Encoder | None:
        """The candidate's tokenizer, if it can be had and is not AutoTokenizer itself."""
        if not self.auto_is_the_engine:
            with contextlib.suppress(NotRun):
                return Encoder(self.title, self.candidate.encode)
        return None

    def ask_of_the_original(self) -> None:
        """Make this check one of transformers and the original, whichever engine the run is about."""
        self._blames_the_folder = False
        if self.standard.name != FILE:
            raise NotApplicable(f"the model has no {FILE} to compare AutoTokenizer with")
        if not self.auto_is_the_engine:
            target = self._subject.target
            self._evidence.details[ASKED_OF] = {"model": target.model, "engine": target.engine}
            self._evidence.about = {"model": self.original.name, "engine": registry.DEFAULT.name, "reference": None}

    def blame_the_folder(self, finding: Finding) -> None:
        """If one library has read both folders, only their files can differ, and the finding says so."""
        if self._blames_the_folder:
            finding.hint = "The candidate's tokenizer is not the original's. Copy the original's files over it."
            finding.diagnosis["tensor"] = "the candidate's tokenizer files"

    def note_an_inherited_departure(self) -> None:
        self._evidence.note(f"Where the folder departs from {self.standard.name}, its original does too.")

    def packaged_samples(self, kinds: Sequence[str] = PACKAGED) -> Iterable[Sample]:
        return itertools.chain.from_iterable(map(self._packaged_samples, kinds))

    def users_samples(self) -> Iterable[Sample]:
        return samples.of_the_user(self._subject.prompts or (), self._subject.options.texts)

    def _packaged_samples(self, kind: str) -> list[Sample]:
        subject = self._subject
        return subject.memo.get(
            f"{kind} texts", lambda: samples.packaged(kind, self.standard, subject.effort.texts, subject.options.seed)
        )

    def _unless_inherited(self, of_folder: Batched, of_original: Batched, of_standard: Batched) -> Batched:
        """``of_folder``, with the standard's result wherever it departs from that only as the original does."""

        def run(inputs: Sequence[Any]) -> list[Any]:
            actual = of_folder(inputs)
            expected = of_standard(inputs)
            departing = [index for index in range(len(inputs)) if not _equal(actual[index], expected[index])]
            inherited = of_original([inputs[index] for index in departing]) if departing else []
            for index, originals in zip(departing, inherited, strict=True):
                if _equal(actual[index], originals):
                    actual[index] = expected[index]
                    self.note_an_inherited_departure()
            return actual

        return run


def _equal(one: Ints | str, other: Ints | str) -> bool:
    return one == other if isinstance(one, str) else np.array_equal(one, other)
