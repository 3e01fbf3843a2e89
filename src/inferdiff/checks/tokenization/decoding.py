"""Whether a tokenizer decodes the standard's ids to the standard's text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.tokenization.batches import Texts
from inferdiff.checks.tokenization.samples import ONLY_RARE_CONTROLS, Sample, without_rare_controls
from inferdiff.checks.tokenization.tokenizers import Batched, Tokenizers
from inferdiff.core import minimise
from inferdiff.core.budget import Budget
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding
from inferdiff.core.results import TOKENIZER_CALL
from inferdiff.core.words import plural

_TIDIED_SPACES = re.compile(r" +(?=[?!.,']|n't)|(?<=') +")
"""The spaces that llama.cpp drops when it decodes a whole sequence, as clean_up_tokenization_spaces does."""


def of_the_candidate(tokenizers: Tokenizers, evidence: Evidence, method: str, samples: Iterable[Sample]) -> Texts:
    """The cases that compare the text of the candidate's ``decode`` or ``stream``."""
    evidence.details[TOKENIZER_CALL] = method
    may_tidy = method == "decode" and not tokenizers.is_a_folder
    comparison = _Comparison(tokenizers, evidence, tokenizers.candidate_decoder(method), may_tidy=may_tidy)
    return Texts(samples, comparison.compare, comparison.verdict, evidence)


def of_auto_tokenizer(tokenizers: Tokenizers, evidence: Evidence, samples: Iterable[Sample]) -> Texts:
    """The cases that compare the text of AutoTokenizer's ``decode``."""
    evidence.details[TOKENIZER_CALL] = "auto_decode"
    tokenizers.ask_of_the_original()
    comparison = _Comparison(tokenizers, evidence, tokenizers.auto.decode, may_tidy=False)
    return Texts(samples, comparison.compare, comparison.verdict, evidence)


class _Comparison:
    """Collects the texts whose ids decode differently over all batches, and makes one finding of them."""

    def __init__(self, tokenizers: Tokenizers, evidence: Evidence, decode: Batched, *, may_tidy: bool) -> None:
        """``may_tidy`` allows ``decode`` to drop the spaces before punctuation."""
        self._tokenizers = tokenizers
        self._standard = tokenizers.standard
        self._evidence = evidence
        self._decode = decode
        self._may_tidy = may_tidy
        self._count = 0
        self._failing: list[str] = []

    def compare(self, texts: Sequence[str], samples: Sequence[Sample]) -> None:
        self._failing += [texts[index] for index in self._differing(texts)]
        self._count += len(texts)
        self._evidence.record(Aspect.TEXT, Against.ORIGINAL, len(texts))

    def verdict(self, budget: Budget) -> Finding | None:
        standard = self._standard
        self._evidence.cases = self._count
        if not self._failing:
            texts = plural(self._count, "text")
            self._evidence.summary = f"The ids of {texts} decode as {standard.name} decodes them."
            return None

        def first_failing(shorter: Sequence[str]) -> int | None:
            return min(self._differing(shorter), default=None) if budget.allows() else None

        text = minimise.thinned_in_batches(min(self._failing, key=len), first_failing)
        ids = standard.encode([text])[0].tolist()
        [actual] = self._decode([ids])
        [expected] = standard.decode([ids])
        finding = Finding(
            "text",
            f"{len(self._failing):,} of {self._count:,} texts decode differently. "
            f"The ids {ids} give {actual!r}, not {expected!r}.",
        )
        finding.input = {"texts": [text]}
        finding.details = {"output": actual, "expected": expected}
        if not self._differing([without_rare_controls(failing) for failing in self._failing]):
            finding.tags.add(ONLY_RARE_CONTROLS)
        self._tokenizers.blame_the_folder(finding)
        return finding

    def _differing(self, texts: Sequence[str]) -> list[int]:
        """The indices of the texts whose ids decode differently."""
        sequences = [ids.tolist() for ids in self._standard.encode(texts)]
        pairs = zip(self._decode(sequences), self._standard.decode(sequences), strict=True)
        return [index for index, (actual, expected) in enumerate(pairs) if not self._are_alike(actual, expected)]

    def _are_alike(self, actual: str, expected: str) -> bool:
        """Whether they are equal, but for the spaces that the tokenizer does not keep anyway."""
        if not self._standard.keeps_spaces:
            return actual.replace(" ", "") == expected.replace(" ", "")
        forms = [actual, actual.removeprefix(" ")] if self._standard.adds_a_space else [actual]
        if expected in forms:
            return True
        return self._may_tidy and _TIDIED_SPACES.sub("", expected) in [_TIDIED_SPACES.sub("", form) for form in forms]
