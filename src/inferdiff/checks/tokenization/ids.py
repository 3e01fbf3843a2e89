"""Whether a tokenizer encodes texts to the standard's ids."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.tokenization import causes, predictions
from inferdiff.checks.tokenization.batches import Texts
from inferdiff.checks.tokenization.samples import ONLY_RARE_CONTROLS, Sample, corpus, without_rare_controls
from inferdiff.checks.tokenization.tally import Tally
from inferdiff.checks.tokenization.tokenizers import Encoder, Tokenizers
from inferdiff.core.budget import Budget
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Crash, Finding, NotApplicable, NotRun, UsageError
from inferdiff.core.results import TOKENIZER_CALL
from inferdiff.core.words import plural
from inferdiff.models.standard import AUTO, FILE

_SHARES_OF_THE_CONTEXT = (0.75, 0.9, 0.98)
"""The lengths of prompts that are cut from the corpus, to see whether they still fit."""
_LONGEST_CONTEXT = 1 << 15


def of_the_candidate(
    tokenizers: Tokenizers, evidence: Evidence, samples: Iterable[Sample], *, prompts_from: str | None = None
) -> Texts:
    """The cases that compare the candidate's ids. ``prompts_from`` names a corpus to cut long prompts from."""
    evidence.details[TOKENIZER_CALL] = "encode"
    second_opinion = Encoder(AUTO, tokenizers.auto.encode) if tokenizers.standard.name == FILE else None
    comparison = _Comparison(tokenizers, evidence, tokenizers.candidate_encoder(), second_opinion, prompts_from)
    return Texts(samples, comparison.compare, comparison.verdict, evidence)


def of_auto_tokenizer(tokenizers: Tokenizers, evidence: Evidence, samples: Iterable[Sample]) -> Texts:
    """The cases that compare AutoTokenizer's ids."""
    evidence.details[TOKENIZER_CALL] = "auto_encode"
    tokenizers.ask_of_the_original()
    second_opinion = tokenizers.second_opinion_on_auto()
    comparison = _Comparison(tokenizers, evidence, Encoder(AUTO, tokenizers.auto.encode), second_opinion, "code")
    return Texts(samples, comparison.compare, comparison.verdict, evidence)


class _Comparison:
    """Counts the mismatches of one encoder over all batches, and makes one finding of them."""

    def __init__(
        self,
        tokenizers: Tokenizers,
        evidence: Evidence,
        tested: Encoder,
        second_opinion: Encoder | None,
        prompts_from: str | None,
    ) -> None:
        self._tokenizers = tokenizers
        self._standard = tokenizers.standard
        self._evidence = evidence
        self._tested = tested
        self._second_opinion = second_opinion
        self._prompts_from = prompts_from
        self._tally = Tally(tokenizers.context)

    def compare(self, texts: Sequence[str], samples: Sequence[Sample]) -> None:
        with ThreadPoolExecutor(1) as thread:  # the engine works in its own process meanwhile
            of_the_standard = thread.submit(self._standard.encode, texts)
            of_the_tested = self._tested.encode(texts)
        for sample, actual, expected in zip(samples, of_the_tested, of_the_standard.result(), strict=True):
            self._tally.add(sample, len(actual), len(expected), same=np.array_equal(actual, expected))
        self._evidence.record(Aspect.IDS, Against.ORIGINAL, len(texts))

    def verdict(self, budget: Budget) -> Finding | None:
        tally = self._tally
        standard = self._standard
        evidence = self._evidence
        tally.end_file()
        evidence.cases = tally.texts
        if not tally.texts:
            raise NotApplicable("the tokenizer has no such tokens")
        if not tally.differing:
            evidence.summary = f"{plural(tally.texts, 'text')} with {tally.tokens:,} tokens get {standard.name}'s ids."
            return None
        all_causes = causes.find_causes(tally.mismatches, self._tested, standard, self._second_opinion, budget)
        if "tokenization" not in evidence.details:  # a diagnosis changes only the causes
            self._count_long_prompts()
            evidence.details["tokenization"] = tally.details() | {"predictions": self._predictions()}
        evidence.details["tokenization"] |= {"causes": all_causes, "side": self._tested.name, "standard": standard.name}
        return self._finding(all_causes)

    def _finding(self, all_causes: list[dict[str, Any]]) -> Finding:
        tally = self._tally
        commonest = all_causes[0]
        expected, actual, *_ = commonest["sides"]
        reason = (
            f"{tally.differing:,} of {plural(tally.texts, 'text')} get other ids ({tally.inflation:+.1%} tokens). "
            f"Smallest: {commonest['text']!r} is {actual['ids']} in {self._tested.name} "
            f"and {expected['ids']} in {self._standard.name}."
        )
        if tally.overflow_count:
            prompts = plural(tally.overflow_count, "prompt")
            reason += f" The context of {tally.context:,} fits {prompts} on one side only."
        finding = Finding("ids", reason)
        finding.input = {"texts": [cause["text"] for cause in all_causes]}
        finding.hint = f"{causes.ADVICE[commonest['cause']]} {causes.blame(commonest)}".strip()
        if self._differs_only_at_rare_controls():
            finding.tags.add(ONLY_RARE_CONTROLS)
        self._tokenizers.blame_the_folder(finding)
        return finding

    def _differs_only_at_rare_controls(self) -> bool:
        if len(self._tally.mismatches) < self._tally.differing:  # not all were kept
            return False
        texts = [without_rare_controls(sample.text) for sample in self._tally.mismatches]
        try:
            return all(map(np.array_equal, self._tested.encode(texts), self._standard.encode(texts)))
        except Crash:
            return False

    def _count_long_prompts(self) -> None:
        """Tell the tally how long each side makes prompts that nearly fill the context."""
        context = self._tally.context
        if not self._prompts_from or not context or context > _LONGEST_CONTEXT:
            return
        text = "\n".join(sample.text for sample in corpus(self._prompts_from))
        repeats = context // max(len(self._standard.encode([text])[0]), 1) + 1
        for share in _SHARES_OF_THE_CONTEXT:
            prompt = self._standard.start(text * repeats, int(share * context))
            where = f"the packaged {self._prompts_from}, cut to {share:.0%} of the context"
            with contextlib.suppress(Crash):
                [actual] = self._tested.encode([prompt])
                [expected] = self._standard.encode([prompt])
                self._tally.check_the_fit(where, len(actual), len(expected))

    def _predictions(self) -> dict[str, Any] | None:
        texts = [sample.text for sample in self._tally.mismatches]
        try:
            return predictions.changed_by(self._tokenizers.model(), texts, self._tested.encode, self._standard)
        except (NotRun, UsageError, Crash) as reason:
            self._evidence.note(f"The change in predictions was not measured: {str(reason).rstrip('.')}.")
            return None
