"""Batches of texts, as the cases of a check that compares two tokenizers on many."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from inferdiff.checks.case_space import Attempt, Case, CaseSpace, shortened
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.tokenization.samples import Sample
from inferdiff.core.budget import Budget
from inferdiff.core.errors import Finding
from inferdiff.core.time_limit import NO_TIME_LEFT

_BATCH_CHARACTERS = 200_000
_BATCH_TEXTS = 4000


@dataclass
class Texts(CaseSpace):
    """A case is a batch, and only a crash is its own finding. The mismatches of all batches make one, at the end."""

    samples: Iterable[Sample]
    compare: Callable[[Sequence[str], Sequence[Sample]], None]
    """Notes the mismatches among some texts. The samples say where each is from."""
    verdict: Callable[[Budget], Finding | None]
    """Gives the finding of all that was compared, if any, with examples that are as small as the budget allows."""
    evidence: Evidence
    _batch: list[Sample] = field(default_factory=list)
    is_survey = True

    def fixed(self) -> Iterator[Case]:
        size = 0
        for sample in self.samples:
            if not self._batch and self.evidence.compared and self.evidence.time_is_up():
                self.evidence.note(f"{NO_TIME_LEFT} for the rest of the texts.")
                return
            self._batch.append(sample)
            size += len(sample.text)
            if size >= _BATCH_CHARACTERS or len(self._batch) >= _BATCH_TEXTS:
                yield self._case()
                size = 0
        yield self._case()  # also if it is empty, so that there is a verdict

    def takes(self, case: Case) -> bool:
        texts = case.get("texts")
        return isinstance(texts, list) and all(isinstance(text, str) for text in texts)

    def run(self, case: Case) -> None:
        batch = self._batch
        self._batch = []
        if texts := case["texts"]:
            self.compare(texts, batch or [Sample("a stored text", text) for text in texts])

    def conclude(self) -> None:
        if finding := self.verdict(Budget(0)):
            raise finding

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        if finding.verdict != "crashed":
            return self.verdict(budget)
        crash = shortened(finding, attempt, "texts")
        if crash.input and len(crash.input["texts"]) == 1:
            crash = shortened(crash, attempt, "texts", of_one=True)
            assert crash.input
            crash.reason += f" The smallest text found is {crash.input['texts'][0]!r}."
        return crash

    def _case(self) -> Case:
        return {"texts": [sample.text for sample in self._batch]}
