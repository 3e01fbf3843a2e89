"""Record and verify goldens: what catches the engine and its reference drifting together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from inferdiff.checks.golden_files import Golden, Pinned, file_name, read_golden, write_golden
from inferdiff.checks.subject import Judge
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.trace import Forced, Greedy, Precision, Trace
from inferdiff.environment import environment
from inferdiff.judge import exact, rounding
from inferdiff.judge.floor import log_softmax
from inferdiff.resources import FIXTURES

DEFAULT_FOLDER = Path("goldens")
_TOKENS, _TOP, _PACKAGED_PROMPTS = 8, 5, 2


class Goldens:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._subject = subject = judge.subject
        self._files = subject.sources.require_original()
        name = file_name(self._files, subject.target.dtype)
        self._own = (subject.options.goldens or DEFAULT_FOLDER) / name
        self._packaged = FIXTURES / "goldens" / name

    def record(self) -> None:
        """Pin today's output. An engine that diverges from its reference is not pinned."""
        subject, inputs = self._subject, self._subject.inputs
        prompts = inputs.natural if inputs.has_own_prompts else inputs.natural[:_PACKAGED_PROMPTS]
        if self._own.exists():
            stored = read_golden(self._own)
            prompts = prompts if inputs.has_own_prompts else [case.prompt for case in stored.cases]
        cases = [self._pin(prompt) for prompt in prompts]
        target = subject.target
        golden = Golden(target.model, target.dtype, target.device, self._files.weights_hash, environment(), cases)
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
            raise _with_changes(golden, Finding("weights", f"The weights are not those that {path} was recorded with."))
        for case in golden.cases:
            try:
                self._compare(case, golden)
            except Finding as finding:
                yield finding

    def _generate(self, prompt: list[int], count: int) -> Trace:
        [trace] = self._subject.engine.generate([prompt], Greedy(count))
        self._judge.equal_up_to_rounding([trace])
        return trace

    def _forced(self, prompt: list[int], tokens: list[int]) -> Trace:
        return Trace(tuple(prompt), tuple(tokens), Forced(len(tokens)), Precision.plain(self._subject.target.dtype))

    def _pin(self, prompt: list[int]) -> Pinned:
        tokens = list(self._generate(prompt, _TOKENS).tokens)
        rescored, floor = self._judge.rescore(self._forced(prompt, tokens))
        truth = log_softmax(rescored.truth)
        top = np.argsort(-truth, axis=-1)[:, :_TOP]
        logprobs = np.take_along_axis(truth, top, -1).round(10)
        return Pinned(prompt, tokens, top.tolist(), logprobs.tolist(), [float(f"{each:.3g}") for each in floor.token])

    def _compare(self, case: Pinned, golden: Golden) -> None:
        """The truth equals the pinned truth, and the engine equals the truth. So the engine equals the golden."""
        judge, forced, pinned_floor = self._judge, self._forced(case.prompt, case.tokens), np.array(case.floor)
        today = self._generate(case.prompt, len(case.tokens))
        rescored, floor = judge.rescore(forced)
        pinned = replace(floor, token=pinned_floor, softmax=np.zeros_like(pinned_floor))
        ids, logprobs = np.array(case.top_tokens), np.array(case.top_logprobs)
        found = list(rounding.of_top_tokens(ids, logprobs, log_softmax(rescored.truth), pinned))
        if golden.device.partition(":")[0] == self._subject.target.device.partition(":")[0]:
            now, then = float(np.median(floor.token)), float(np.median(pinned_floor))
            what = f"The rounding error of the plainest path has grown from {then:.2g} to {now:.2g}."
            found.append(rounding.measure("floor-growth", now, then, floor, what))
        for measure in found:
            judge.evidence.saw(replace(measure, kind=f"golden/{measure.kind}"))
            if measure.exceeded:
                reason = f"The engine agrees with its reference, but both have left the golden. {measure}"
                raise _with_changes(golden, judge.finding("drift", reason, today, expected=case.tokens))
        if (at := exact.first_difference(today.tokens, case.tokens)) is not None:
            judge.evidence.note(f"One text differs from the golden after a tie at token {at + 1}.")


def _with_changes(golden: Golden, finding: Finding) -> Finding:
    now = environment()
    changes = [
        f"{name} {was} is now {now.get(name)}" for name, was in golden.environment.items() if was != now.get(name)
    ]
    since = f"Since it was recorded: {'; '.join(changes)}." if changes else "The environment is unchanged."
    look = "" if finding.kind == "weights" else " The weights are the same; the config may not be."
    finding.hint = f"{since}{look} If the change is intended, run with --update-goldens."
    return finding
