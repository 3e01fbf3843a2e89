"""Drive one live engine through calls in any order, and compare each result with a fresh engine's."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st

from inferdiff.checks.case_space import Attempt, Case, CaseSpace, shortened
from inferdiff.checks.judge import Judge
from inferdiff.checks.state.differences import AgainstFresh
from inferdiff.core.budget import Budget
from inferdiff.core.calls import InSession
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.recorder import Origin
from inferdiff.core.steps import Step
from inferdiff.core.trace import Trace
from inferdiff.core.words import plural
from inferdiff.inputs.draws import drawing_only, tokens_fit

_WITH_RESULTS = ("generate", "search")


class CallOrders(CaseSpace):
    """Orders of calls in one session. A case is a list of steps, under the key ``calls``."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._evidence = judge.evidence
        self._recorder = judge.subject.recorder
        self._inputs = inputs = judge.subject.inputs
        self._seed = judge.subject.options.seed
        self._info = inputs.info
        self._usual_prompt = inputs.prompt(min(13, inputs.prompt_length))
        self._parting_prompt = self._usual_prompt[:7] + inputs.tokens(3, 300)
        self._prompts = [self._usual_prompt, self._usual_prompt[:2], self._parting_prompt, inputs.tokens(5, 500)]
        """They continue each other, part from each other, or have nothing in common."""
        self._fresh_results: dict[str, list[Trace]] = {}
        self._orders_run = 0
        self._is_stored = True
        """Whether the order is a stored one. That shows a fault to be gone only if all of its calls run."""

    def takes(self, case: Case) -> bool:
        steps = case.get("calls")
        return isinstance(steps, list) and bool(steps) and all(isinstance(step, dict) for step in steps)

    def fits(self, case: Case) -> bool:
        return all(map(self._fits, case["calls"]))

    def fixed(self) -> Iterator[Case]:
        """Each changed setting as the first step, then each kind of call between two others."""
        self._is_stored = False
        first = Step(call="generate", prompt=self._usual_prompt)
        parting = Step(call="generate", prompt=self._parting_prompt)
        settings = self._info.settings
        changes = [Step(call="set", name=name, value=values[-1]) for name, values in settings.items()]
        undoings = [Step(call="set", name=name, value=values[0]) for name, values in settings.items()]
        each_kind_of_call = [first]
        for step in self._steps([self._usual_prompt]):
            if step["call"] != "set":
                each_kind_of_call += [step, parting]
        yield {"calls": [*changes, first]}
        yield {"calls": each_kind_of_call}
        yield {"calls": [first, *changes, parting, *undoings, first]}

    def drawn(self) -> list[Case]:
        orders: list[list[Step]] = []

        class Machine(stateful.RuleBasedStateMachine):
            @stateful.initialize()
            def start(self) -> None:
                orders.append([])

            @stateful.rule(step=st.sampled_from(self._steps(self._prompts)))
            def take(self, step: Step) -> None:
                orders[-1].append(step)

        effort = self._inputs.effort
        if effort.draws:
            settings = drawing_only(effort.draws, stateful_step_count=effort.calls)
            stateful.run_state_machine_as_test(hypothesis.seed(self._seed)(Machine), settings=settings)
        return [{"calls": steps} for steps in orders]

    def run(self, case: Case) -> Iterator[Finding]:
        steps = case["calls"]
        self._recorder.run(InSession("live", ()))  # an engine that cannot start a session refuses the whole order
        self._orders_run += 1
        for count in range(1, len(steps) + 1):
            call = InSession("live", tuple(steps[:count]))
            try:
                self._take_the_last_step(call)
            except NotRun as refusal:
                if self._is_stored:
                    raise
                self._evidence.note(f"Some calls did not run: {refusal}.")
            except Finding as finding:
                finding.input = {"calls": steps[:count]}
                finding.details["call"] = str(call)
                # Without its trace: the reference knows nothing of a session's settings, so it cannot localise it.
                finding.origin = replace(finding.origin or Origin(call), trace=None)
                yield finding

    def conclude(self) -> None:
        results = self._evidence.count(Aspect.CALLS)
        if not results:
            raise NotRun("the engine refuses every call")
        counts = f"{plural(results, 'result')} in {plural(self._orders_run, 'order')}"
        self._evidence.summary = f"{counts} equal a fresh engine's."

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding:
        return shortened(finding, attempt, "calls")

    def close(self) -> None:
        with contextlib.suppress(Finding, NotRun):
            self._recorder.end_sessions()

    def _steps(self, prompts: Sequence[list[int]]) -> list[Step]:
        """Every step that the engine's sessions can take with these prompts."""
        steps = [Step(call="reset")] if "reset" in self._info.calls else []
        for name, values in self._info.settings.items():
            steps += [Step(call="set", name=name, value=value) for value in values]
        for call in self._info.calls:
            if call == "search":
                steps += [Step(call=call, prompt=prompt, width=3) for prompt in prompts]
            elif call != "reset":
                steps += [Step(call=call, prompt=prompt) for prompt in prompts]
        return steps

    def _fits(self, step: Step) -> bool:
        """Whether the engine can take a stored step. Its prompt may be any that fits, since another seed chose it."""
        if "prompt" not in step:
            return step in self._steps([])
        prompt = step["prompt"]
        return isinstance(prompt, list) and tokens_fit(prompt, self._inputs) and step in self._steps([prompt])

    def _take_the_last_step(self, call: InSession) -> None:
        """If that step has a result, it must be that of a fresh engine with the same settings."""
        live = self._recorder.run(call)
        last = call.steps[-1]
        if last["call"] in _WITH_RESULTS:
            changes = self._changed_settings(call.steps)
            AgainstFresh(self._judge, changes).compare(live, self._on_a_fresh_engine((*changes, last)))
            self._evidence.record(Aspect.CALLS, Against.ITSELF)

    def _changed_settings(self, steps: Sequence[Step]) -> list[Step]:
        """The steps that set what is not at its default after all of ``steps``, by the setting's name."""
        latest: dict[str, Step] = {}
        for step in steps:
            if step["call"] == "set":
                latest[step["name"]] = step
            elif step["call"] == "reset":
                latest.clear()
        return [step for name, step in sorted(latest.items()) if step["value"] != self._info.settings[name][0]]

    def _on_a_fresh_engine(self, steps: tuple[Step, ...]) -> list[Trace]:
        key = json.dumps(steps)
        if key not in self._fresh_results:
            self._fresh_results[key] = self._recorder.run(InSession("fresh", steps))
        return self._fresh_results[key]
