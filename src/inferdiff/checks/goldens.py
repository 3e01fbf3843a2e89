"""Record and verify goldens: what catches the engine and its reference drifting together."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from inferdiff.checks.golden_files import Golden, Pinned, file_name, read_golden, write_golden
from inferdiff.checks.judge import Judge
from inferdiff.core.deferral import each
from inferdiff.core.errors import Finding, NotRun, Postponed
from inferdiff.core.questions import REFUSED
from inferdiff.core.trace import Forced, Greedy, Precision, Trace
from inferdiff.environment import environment
from inferdiff.inputs.prompts import PACKAGED, PromptEntry, read_prompts
from inferdiff.judge import exact, rounding
from inferdiff.judge.floor import log_softmax
from inferdiff.resources import FIXTURES

DEFAULT_FOLDER = Path("goldens")
_NEW_TOKENS = 8
_TOP = 5
"""How many of the likeliest tokens are pinned at each step."""
_PACKAGED_PROMPTS = 2


class Goldens:
    """The golden of one model and dtype: the user's own, or else a packaged one."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._subject = subject = judge.subject
        self._files = subject.sources.require_original_weights()
        name = file_name(self._files, subject.target.dtype)
        self._own = (subject.options.goldens or DEFAULT_FOLDER) / name
        self._packaged = FIXTURES / "goldens" / name

    def record(self) -> None:
        """Pin today's output. An engine that diverges from its reference is not pinned."""
        cases = each(lambda prompt: self._pin(*prompt), self._prompts_to_pin())
        target = self._subject.target
        weights = self._files.weights_hash
        golden = Golden(target.model, target.dtype, target.device, weights, self._environment(cases), cases)
        write_golden(golden, self._own)
        self._judge.evidence.note(f"Recorded {self._own}; this run had nothing earlier to compare with.")

    def verify(self) -> Iterator[Finding]:
        path = self._own if self._own.exists() else self._packaged
        if not path.exists():
            raise NotRun("no golden is stored for this model: record one with --update-goldens")
        golden = read_golden(path)
        if golden.weights != self._files.weights_hash:
            if path != self._own:
                raise NotRun("the packaged golden is of other weights: record your own with --update-goldens")
            finding = Finding("weights", f"The weights are not those that {path} was recorded with.")
            raise self._with_changes(golden, finding)
        self._note_unpinned(golden)
        for case in golden.cases:
            try:
                self._compare_ids(case, golden)
            except Finding as finding:
                yield finding
            try:
                self._compare(case, golden)
            except Postponed:
                continue
            except Finding as finding:
                yield finding

    def _prompts_to_pin(self) -> list[tuple[list[int], PromptEntry | None]]:
        """The user's prompts, or else the stored golden's, or else packaged ones. Each has its ids and any text."""
        subject = self._subject
        stored = read_golden(self._own) if self._own.exists() else None  # a damaged or newer file is not replaced
        if subject.prompts:
            return list(itertools.zip_longest(subject.inputs.natural, subject.prompts))
        if stored:
            return [(case.prompt, _prompt_of(case)) for case in stored.cases]
        texts = read_prompts(PACKAGED) if subject.text.reads_prose else []
        return list(itertools.zip_longest(subject.inputs.natural, texts))[:_PACKAGED_PROMPTS]

    def _note_unpinned(self, golden: Golden) -> None:
        """Note the user's prompts that the golden was not recorded with, since it says nothing of them."""
        pinned = [case.text["content"] if case.text else case.prompt for case in golden.cases]
        given = zip(self._subject.prompts or (), self._subject.inputs.natural, strict=False)
        if count := sum(prompt.content not in pinned and ids not in pinned for prompt, ids in given):
            reason = "the golden was recorded with other prompts: run with --update-goldens"
            self._judge.evidence.details[REFUSED] = {"count": count, "reason": reason}
            self._judge.evidence.note(f"{count:,} of your prompts are not in the golden.")

    def _environment(self, cases: Sequence[Pinned]) -> dict[str, str]:
        """The releases in the engine's interpreter, and its tokenizer if any case has a text."""
        subject = self._subject
        if subject.options.python:
            releases = dict(subject.host.build("inferdiff.worker.probe:Environment").info)
        else:
            releases = dict(environment())
        if any(case.text for case in cases):
            releases["tokenizer"] = subject.auto_tokenizer.info
        return releases

    def _compare_ids(self, case: Pinned, golden: Golden) -> None:
        """The prompt's text gets the pinned ids. Every other comparison gives both sides the same ids."""
        if not case.text:
            return
        expected = case.text["ids"]
        actual = self._subject.auto_tokenizer.prompt(case.text["content"], case.text["tools"])
        start = exact.first_difference(actual, expected)
        if start is not None:
            end = start + 4
            finding = Finding(
                "ids",
                f"The same prompt now gets other ids than in the golden: from token {start + 1} on, "
                f"{actual[start:end]} in place of {expected[start:end]}.",
            )
            finding.details["prompt"] = self._subject.text.decode(expected[:end])[-240:]
            raise self._with_changes(golden, finding)

    def _generate(self, prompt: list[int], count: int) -> Trace:
        [trace] = self._subject.engine.generate([prompt], Greedy(count))
        self._judge.equal_up_to_rounding([trace])
        return trace

    def _forced(self, prompt: list[int], tokens: list[int]) -> Trace:
        return Trace(tuple(prompt), tuple(tokens), Forced(len(tokens)), Precision.plain(self._subject.target.dtype))

    def _pin(self, prompt: list[int], entry: PromptEntry | None) -> Pinned:
        tokens = list(self._generate(prompt, _NEW_TOKENS).tokens)
        rescored, floor = self._judge.rescore(self._forced(prompt, tokens))
        truth = log_softmax(rescored.truth)
        top = np.argsort(-truth, axis=-1)[:, :_TOP]
        logprobs = np.take_along_axis(truth, top, -1).round(10)
        floors = [float(f"{noise:.3g}") for noise in floor.token]
        text = None
        if entry:
            ids = self._subject.auto_tokenizer.prompt(entry.content, entry.tools)
            text = {"content": entry.content, "tools": entry.tools, "ids": ids}
        return Pinned(prompt, tokens, top.tolist(), logprobs.tolist(), floors, text)

    def _compare(self, case: Pinned, golden: Golden) -> None:
        """The truth equals the pinned truth, and the engine equals the truth. So the engine equals the golden."""
        judge = self._judge
        today = self._generate(case.prompt, len(case.tokens))
        rescored, floor = judge.rescore(self._forced(case.prompt, case.tokens))
        pinned_noise = np.array(case.floor)
        pinned_floor = replace(floor, token=pinned_noise, softmax=np.zeros_like(pinned_noise))
        ids = np.array(case.top_tokens)
        logprobs = np.array(case.top_logprobs)
        measures = list(rounding.of_top_tokens(ids, logprobs, log_softmax(rescored.truth), pinned_floor))
        if _kind_of(golden.device) == _kind_of(self._subject.target.device):
            now = float(np.median(floor.token))
            then = float(np.median(pinned_noise))
            what = f"The rounding error of an eager pass has grown from {then:.2g} to {now:.2g}."
            measures.append(rounding.measure("floor-growth", now, then, floor, what))
        for measure in measures:
            judge.evidence.saw(replace(measure, kind=f"golden/{measure.kind}"))
            if measure.exceeded:
                reason = f"The engine agrees with its reference, but both differ from the recorded golden. {measure}"
                raise self._with_changes(golden, judge.finding("drift", reason, today, expected=case.tokens))
        parting = exact.first_difference(today.tokens, case.tokens)
        if parting is not None:
            judge.evidence.note(f"One text differs from the golden after a tie at token {parting + 1}.")

    def _with_changes(self, golden: Golden, finding: Finding) -> Finding:
        """The finding, with a hint on what has changed in the environment since the golden was recorded."""
        now = self._environment(golden.cases)
        changes = [
            f"{name} {was} is now {now.get(name)}" for name, was in golden.environment.items() if was != now.get(name)
        ]
        if changes:
            hint = f"Since it was recorded: {'; '.join(changes)}."
        elif golden.format == 1:
            hint = "No package has changed since it was recorded."
        else:
            hint = "The environment is unchanged."
        if golden.format == 1:
            hint += " If it was recorded with --python, then it names the run's releases, and not that interpreter's."
        if finding.kind == "drift":
            hint += " The weights are the same; the config may not be."
        finding.hint = f"{hint} If the change is intended, run with --update-goldens."
        return finding


def _kind_of(device: str) -> str:
    """The device without its number, as "cuda" for "cuda:1"."""
    return device.partition(":")[0]


def _prompt_of(case: Pinned) -> PromptEntry | None:
    return PromptEntry.of(case.text["content"], "the golden", case.text["tools"]) if case.text else None
