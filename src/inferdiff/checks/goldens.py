"""Record and verify goldens: what catches the engine and its reference drifting together."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from inferdiff.checks.golden_files import Golden, Pinned, file_name, read_golden, write_golden
from inferdiff.checks.subject import Judge
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.questions import REFUSED
from inferdiff.core.trace import Forced, Greedy, Precision, Trace
from inferdiff.environment import environment
from inferdiff.inputs.prompts import PACKAGED, PromptEntry, read_prompts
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
        texts = subject.prompts or (read_prompts(PACKAGED) if subject.text.reads_prose else ())
        prompts = list(itertools.zip_longest(inputs.natural, texts))[: None if subject.prompts else _PACKAGED_PROMPTS]
        if self._own.exists():
            stored = read_golden(self._own)
            prompts = prompts if subject.prompts else [(case.prompt, _prompt_of(case)) for case in stored.cases]
        cases = [self._pin(*each) for each in prompts]
        target, now = subject.target, self._environment(cases)
        golden = Golden(target.model, target.dtype, target.device, self._files.weights_hash, now, cases)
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
            raise self._with_changes(
                golden, Finding("weights", f"The weights are not those that {path} was recorded with.")
            )
        self._note_unpinned(golden)
        for case in golden.cases:
            try:
                self._compare_ids(case, golden)
            except Finding as finding:
                yield finding
            try:
                self._compare(case, golden)
            except Finding as finding:
                yield finding

    def _note_unpinned(self, golden: Golden) -> None:
        """A golden says nothing of the user's prompts that it was not recorded with."""
        pinned = [case.text["content"] if case.text else case.prompt for case in golden.cases]
        given = zip(self._subject.prompts or (), self._subject.inputs.natural, strict=False)
        if count := sum(prompt.content not in pinned and ids not in pinned for prompt, ids in given):
            reason = "the golden was recorded with other prompts: run with --update-goldens"
            self._judge.evidence.details[REFUSED] = {"count": count, "reason": reason}
            self._judge.evidence.note(f"{count:,} of your prompts are not in the golden.")

    def _environment(self, cases: Sequence[Pinned]) -> dict[str, str]:
        """Of the interpreter that the engine runs in."""
        subject = self._subject
        found = (
            subject.host.build("inferdiff.worker.probe:Environment").info if subject.options.python else environment()
        )
        return found | ({"tokenizer": self._subject.auto_tokenizer.info} if any(case.text for case in cases) else {})

    def _compare_ids(self, case: Pinned, golden: Golden) -> None:
        """Every other comparison gives both sides the same ids, so only this one sees the tokenizer change."""
        if not case.text:
            return
        then, now = case.text["ids"], self._subject.auto_tokenizer.prompt(case.text["content"], case.text["tools"])
        if (at := exact.first_difference(now, then)) is not None:
            finding = Finding(
                "ids",
                f"The same prompt now gets other ids than in the golden: from token {at + 1} on, {now[at : at + 4]} "
                f"in place of {then[at : at + 4]}.",
            )
            finding.details["prompt"] = self._subject.text.decode(then[: at + 4])[-240:]
            raise self._with_changes(golden, finding)

    def _generate(self, prompt: list[int], count: int) -> Trace:
        [trace] = self._subject.engine.generate([prompt], Greedy(count))
        self._judge.equal_up_to_rounding([trace])
        return trace

    def _forced(self, prompt: list[int], tokens: list[int]) -> Trace:
        return Trace(tuple(prompt), tuple(tokens), Forced(len(tokens)), Precision.plain(self._subject.target.dtype))

    def _pin(self, prompt: list[int], text: PromptEntry | None) -> Pinned:
        tokens = list(self._generate(prompt, _TOKENS).tokens)
        rescored, floor = self._judge.rescore(self._forced(prompt, tokens))
        truth = log_softmax(rescored.truth)
        top = np.argsort(-truth, axis=-1)[:, :_TOP]
        logprobs = np.take_along_axis(truth, top, -1).round(10)
        floors, said = [float(f"{each:.3g}") for each in floor.token], None
        if text:
            said = {
                "content": text.content,
                "tools": text.tools,
                "ids": self._subject.auto_tokenizer.prompt(text.content, text.tools),
            }
        return Pinned(prompt, tokens, top.tolist(), logprobs.tolist(), floors, said)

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
            what = f"The rounding error of an eager pass has grown from {then:.2g} to {now:.2g}."
            found.append(rounding.measure("floor-growth", now, then, floor, what))
        for measure in found:
            judge.evidence.saw(replace(measure, kind=f"golden/{measure.kind}"))
            if measure.exceeded:
                reason = f"The engine agrees with its reference, but both differ from the recorded golden. {measure}"
                raise self._with_changes(golden, judge.finding("drift", reason, today, expected=case.tokens))
        if (at := exact.first_difference(today.tokens, case.tokens)) is not None:
            judge.evidence.note(f"One text differs from the golden after a tie at token {at + 1}.")

    def _with_changes(self, golden: Golden, finding: Finding) -> Finding:
        now, then = self._environment(golden.cases), golden.environment
        changes = [f"{name} {was} is now {now.get(name)}" for name, was in then.items() if was != now.get(name)]
        since = f"Since it was recorded: {'; '.join(changes)}." if changes else "The environment is unchanged."
        if golden.format == 1:
            since = since if changes else "No package has changed since it was recorded."
            since += " If it was recorded with --python, then it names the run's releases, and not that interpreter's."
        look = " The weights are the same; the config may not be." * (finding.kind == "drift")
        finding.hint = f"{since}{look} If the change is intended, run with --update-goldens."
        return finding


def _prompt_of(case: Pinned) -> PromptEntry | None:
    return PromptEntry.of(case.text["content"], "the golden", case.text["tools"]) if case.text else None
