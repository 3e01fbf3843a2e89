"""What the verdict on each model rests on. It is computed from the records of what was compared."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inferdiff.core.compared import OUTPUT, counted
from inferdiff.core.results import ASKED_OF, NOT_APPLICABLE, Result
from inferdiff.core.target import ANY_DTYPE
from inferdiff.core.words import plural, some
from inferdiff.report.devices import engine_on_device


@dataclass(frozen=True)
class Basis:
    """The results of one model in one engine, on one device."""

    model: str
    engine: str
    device: str
    results: Sequence[Result]

    @property
    def compares_output(self) -> bool:
        return any(result.judges_the_output for result in self.results)

    @property
    def sentences(self) -> str:
        decided = sum(result.has_a_verdict for result in self.results)
        selected = sum(result.kind != NOT_APPLICABLE for result in self.results)
        verdicts = f"{decided:,} of {plural(selected, 'check')} gave a verdict"
        parts = [f"{self.model} in {engine_on_device(self.results[-1], self.engine)}: {verdicts}."]
        parts += self._output() if self.compares_output else ["Its output was not compared."]
        if others := self._other_counts():
            parts.append(f"It {'also ' if self.compares_output else ''}compared {some(others, 4)}.")
        return " ".join(parts)

    def _output(self) -> list[str]:
        by_dtype = defaultdict(list)
        for result in self.results:
            if result.dtype != ANY_DTYPE and result.kind != NOT_APPLICABLE:
                by_dtype[result.dtype].append(result)
        compared = {dtype: results for dtype, results in by_dtype.items() if references_of_output(results)}
        sentences = [_output_in(dtype, results) for dtype, results in compared.items()]
        if uncompared := [dtype for dtype in by_dtype if dtype not in compared]:
            sentences.append(f"No output was compared in {some(uncompared, 5)}.")
        return sentences

    def _other_counts(self) -> list[str]:
        counts: Counter[str] = Counter()
        for result in self.results:
            if not result.has_a_verdict:
                continue
            for record in result.compared:
                if record["what"] not in OUTPUT:
                    counts[record["what"]] += record["count"]
        return [counted(count, what) for what, count in counts.items()]


def bases(results: Iterable[Result]) -> list[Basis]:
    """A basis for each model, engine and device. Those whose output was not compared come first."""
    grouped = defaultdict(list)
    for result in results:
        check = vars(result) | result.details.get(ASKED_OF, {})
        grouped[check["model"], check["engine"], result.device].append(result)
    unsorted = [Basis(model, engine, device, its_results) for (model, engine, device), its_results in grouped.items()]
    return sorted(unsorted, key=lambda basis: basis.compares_output)


def references_of_output(results: Iterable[Result]) -> list[str]:
    """What the model's output was compared with, in these results."""
    records = (record for result in results if result.has_a_verdict for record in result.compared)
    return list(dict.fromkeys(record["against"] for record in records if record["what"] in OUTPUT))


def _output_in(dtype: str, results: Sequence[Result]) -> str:
    positions = plural(sum(result.output_positions for result in results), "position")
    sentence = f"In {dtype}, it compared {positions} with {some(references_of_output(results))}"
    visible = [result.sensitivity for result in results if result.output_positions and result.sensitivity]
    if visible:
        sentence += f", and an error of {statistics.median(visible):.2g} in the scores would have shown"
    return f"{sentence}."
