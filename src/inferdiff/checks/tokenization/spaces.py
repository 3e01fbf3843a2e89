"""The cases of the tokenization checks: batches of texts, and conversations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferdiff.checks.case_space import Attempt, Case, CaseSpace, shortened
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.tokenization.samples import Sample
from inferdiff.core.budget import Budget
from inferdiff.core.errors import Finding
from inferdiff.core.time_limit import NO_TIME_LEFT
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.models.text import Messages

_BATCH_CHARACTERS, _BATCH_TEXTS = 200_000, 4000


@dataclass
class Texts(CaseSpace):
    """A case is a batch, and only a crash is its own finding. The mismatches of all batches make one, at the end."""

    samples: Iterable[Sample]
    compare: Callable[[Sequence[str], Sequence[Sample]], None]
    """Notes the mismatches among some texts. The samples say where each is from."""
    verdict: Callable[[Budget], Finding | None]
    """Of all that was compared, with examples that are as small as the budget allows."""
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
                yield {"texts": [each.text for each in self._batch]}
                size = 0
        yield {"texts": [each.text for each in self._batch]}  # also if it is empty, so that there is a verdict

    def takes(self, case: Case) -> bool:
        return isinstance(texts := case.get("texts"), list) and all(isinstance(text, str) for text in texts)

    def run(self, case: Case) -> None:
        batch, self._batch = self._batch, []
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


@dataclass
class Conversations(CaseSpace):
    conversations: Iterable[PromptEntry]
    compare: Callable[[Messages, Any], None]
    """Takes the messages, and the tools if there are any."""

    def fixed(self) -> Iterator[Case]:
        for prompt in self.conversations:
            yield {"messages": prompt.content} | ({"tools": prompt.tools} if prompt.tools else {})

    def takes(self, case: Case) -> bool:
        return case.keys() - {"tools"} == {"messages"}

    def run(self, case: Case) -> None:
        self.compare(case["messages"], case.get("tools"))

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding:
        tools = {key: value for key, value in (finding.input or {}).items() if key == "tools"}
        return shortened(finding, lambda case: attempt(case | tools), "messages")
