"""The pytest hooks of a process that runs checks: prepare them, and turn their endings into results."""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Generator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, Protocol

import pytest

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.subject import Subject
from inferdiff.core.deferral import Asking
from inferdiff.core.errors import IN_THE_SCORES, POISONED, Finding, NotApplicable, NoTime, NotRun, UsageError
from inferdiff.core.exercise import Exercise
from inferdiff.core.options import Options
from inferdiff.core.results import EDITS, EXERCISED, SENT, SERVED_BY, STARTS, TENSOR_TYPE, Result
from inferdiff.core.target import ANY_DTYPE, Target
from inferdiff.core.time_limit import NO_TIME_LEFT, TimeLimit
from inferdiff.diagnose.reproduce import gathering
from inferdiff.engines.commands import Commands
from inferdiff.engines.mixins import Serves
from inferdiff.engines.pairing import Pairing
from inferdiff.models.devices import sticky_cuda_error
from inferdiff.models.facts import IN_THE_LOGITS
from inferdiff.plugin import calling, collection
from inferdiff.plugin.check_process import RanElsewhere, ReplacementProcess
from inferdiff.plugin.outcomes import show_result
from inferdiff.plugin.planning import make_plan
from inferdiff.plugin.run import Plan, Progress, Run
from inferdiff.plugin.selection import Selection
from inferdiff.plugin.waiting import WaitingItems
from inferdiff.report.launch import edits_in_words
from inferdiff.runner.acceptance import Acceptance
from inferdiff.runner.earlier import EarlierInputs, earlier_inputs, key_of
from inferdiff.runner.loader import Loader
from inferdiff.runner.outcome import result_of
from inferdiff.runner.tapes import Tapes, add_to_result
from inferdiff.runner.turns import NO_TURN
from inferdiff.runner.waiting import CheckProgress

_EVIDENCE = pytest.StashKey[Evidence]()


class Relay(Protocol):
    """Takes the results in place of an output folder, where the run is a part of a larger one."""

    def plan(self, checks: list[dict[str, Any]]) -> None: ...

    def add(self, result: Result) -> None: ...


class Session(Run):
    def __init__(
        self,
        options: Options,
        on_progress: Progress | None = None,
        relay: Relay | None = None,
        earlier: EarlierInputs | None = None,
    ) -> None:
        super().__init__(options, on_progress)
        self._relay = relay
        if earlier is None and options.replay is None and not relay:
            earlier = earlier_inputs(options.out)
        self._earlier = earlier or {}
        self._selection = Selection(options)
        self._workers = 1
        self._subject: Subject | None = None
        self._releases: dict[str, str] = {}
        self._metadata_hints: dict[object, str] = {}
        self._diagnosed: dict[tuple[str, str], pytest.Item] = {}
        self._replacement: ReplacementProcess | None = None
        self._waiting_checks = WaitingItems()
        self._tapes = Tapes()

    @cached_property
    def _groups(self) -> list[list[pytest.Item]]:
        """The checks in groups, each of which runs in one process."""
        return self._selection.grouped(self._workers)

    @cached_property
    def _peers(self) -> dict[pytest.Item, dict[Target, Pairing]]:
        """For each check, the quantized models whose loss is measured in its process."""
        measured = map(self._selection.measured_for_loss, self._groups)
        return {item: peers for group, peers in zip(self._groups, measured, strict=True) for item in group}

    @cached_property
    def _loader(self) -> Loader:
        return Loader(self.options)

    @cached_property
    def _acceptance(self) -> Acceptance:
        return Acceptance(self.options)

    @property
    def _server(self) -> Serves | None:
        """The plug-in of the current subject, if that is a live server."""
        plugin = self._subject.plugin if self._subject else None
        return plugin if isinstance(plugin, Serves) else None

    def judge_for(self, item: pytest.Item) -> Judge:
        """The ``judge`` fixture of a check, with its model loaded. Raises ``NotRun`` if the check is not to run."""
        target = collection.target_of(item)
        assert target is not None
        check = collection.identity(item)
        if self._replacement:
            self._subject = None  # a finding comes with its facts
            raise RanElsewhere(self._replacement.run(check))
        if reason := self._selection.missing_device(target):
            raise NotRun(reason)
        declaration = collection.declared(item)
        progress = self._waiting_checks.progress_of(item)
        if not progress.round:
            progress.is_needed = self._pace.is_needed(check, compares_output=declaration.compares_output)
            progress.is_needed |= declaration.runs_in_overtime
            if not progress.is_needed and not self._pace.has_time_for(collection.cost_of(item, self.options)):
                raise NoTime(NO_TIME_LEFT)
        if target.dtype != "float32" and declaration.float32_only:
            advice = "" if self._selection.pairing_of(target).quantized else ": add --dtype float32"
            raise NotRun(declaration.float32_only + advice)
        subject = self._load(item, target)
        subject.deferral.start(progress.round, progress.asking, progress.kept)
        if subject.commands and "restarts" not in declaration.needs:
            subject.commands.resume()
        _require_capabilities(subject, declaration.needs)
        if not self._selection.turns.get(item, True):
            raise NotRun(NO_TURN)
        if slow := declaration.slow_path:
            subject.inputs.postpone(slow.name, slow.why, slow.how)
        subject.tape = progress.tape = progress.tape or self._tapes.new(subject, f"{check['suite']}/{check['check']}")
        if subject.tape:
            subject.tape.rewind()
        return Judge(subject, self._new_evidence(item, subject, progress))

    def _load(self, item: pytest.Item, target: Target) -> Subject:
        pairing = self._selection.pairing_of(target)
        runs_weights = target.model in self._selection.with_weights
        self._subject = subject = self._loader.load(target, pairing, self._peers[item], runs_weights=runs_weights)
        if subject.release:
            self._releases[target.engine] = subject.release
        if causes := [name for name in subject.differences if name in IN_THE_LOGITS]:
            self._metadata_hints[target] = f"The likely cause is that the {' and '.join(causes)} is not the original's."
        return subject

    def _new_evidence(self, item: pytest.Item, subject: Subject, progress: CheckProgress) -> Evidence:
        evidence = item.stash[_EVIDENCE] = Evidence()
        evidence.one_case = item in self._selection.turns
        evidence.time_limit = self._time_limit(subject, is_needed=progress.is_needed)
        if progress.round:  # the cases that were sent in time are all judged
            evidence.time_limit = replace(evidence.time_limit, deadline=math.inf)
        if not (subject.tape and subject.tape.is_sealed):
            evidence.earlier = self._earlier.get(key_of(collection.identity(item)), [])
        evidence.accepts = partial(self._accepts, item, subject.sources.model_type)
        if self.options.profile == "sweep" and self.options.diagnose is None:
            evidence.repeats = partial(self._repeats, item, subject.sources.model_type)
        if self._server and (served_by := self._server.served_by()):
            engine, release = served_by
            evidence.details[SERVED_BY] = engine
            self._releases[engine] = release
        _describe(subject, evidence)
        if subject.commands:
            _describe_the_command(subject.commands, evidence, collection.declared(item).needs)
            subject.commands.exercise = Exercise()
        return evidence

    def _time_limit(self, subject: Subject, *, is_needed: bool) -> TimeLimit:
        """A check that the run needs may go on past the limit, until it has enough evidence for a verdict."""
        limit = self._pace.limit(self._waiting())
        if self.options.minutes is None or subject.target.dtype == ANY_DTYPE:
            return limit
        with contextlib.suppress(NotRun):  # the check will say why, if it needs the engine
            limit = replace(limit, stop_engine_at=subject.recorder.stop_at)
        limit.stop_engine_at(math.inf if is_needed else limit.cutoff)
        return limit

    def pytest_configure(self, config: pytest.Config) -> None:
        super().pytest_configure(config)
        config.pluginmanager.register(calling)
        for marker in collection.MARKERS:
            config.addinivalue_line("markers", marker)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if collection.TARGET in metafunc.fixturenames:
            self._selection.parametrize(metafunc)

    @pytest.hookimpl(trylast=True)  # after -m and -k
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        self._selection.choose(config, items)
        for item in self._selection.checks:  # where warnings are errors, an engine's would read as its crash
            item.add_marker(pytest.mark.filterwarnings("ignore"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        try:
            if not session.config.option.collectonly:
                self._prepare()
        except UsageError as error:
            self.stop(error)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not collection.target_of(item):
            return None
        self._waiting_checks.run(item, nextitem, self._sweep)
        if self._subject and not self._waiting_checks:
            self._subject.deferral.forget()
        return True

    def _sweep(self) -> None:
        try:
            if not self._replacement:  # which runs the checks from their start
                self._waiting_checks.sweep()
        except UsageError as error:  # such as a file that has changed meanwhile
            self.stop(error)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo.value if call.excinfo else None
        if call.when == "setup" and error is None:
            self._loading[item.nodeid] = call.duration
        if not collection.target_of(item) or call.when == "teardown" or (call.when == "setup" and error is None):
            return (yield)
        if isinstance(error, UsageError):
            self.stop(error)
        progress = self._waiting_checks.progress_of(item)
        progress.seconds += call.duration + self._loading.get(item.nodeid, 0.0)
        evidence = item.stash.get(_EVIDENCE, Evidence())
        if self._subject and self._subject.deferral.must_wait and not sticky_cuda_error():
            progress.add_sent(self._server.take_sent() if self._server else None)
            self._pace.awaits(collection.identity(item), compares_output=collection.declared(item).compares_output)
            item.stash[_EVIDENCE] = self._waiting_checks.postpone(item, evidence, self._subject)
            call.excinfo = None
            return (yield)
        if self._subject:
            self._subject.deferral.start(0, Asking.AT_ONCE)
            if standing := self._waiting_checks.standing(item, evidence, self._subject):
                item.stash[_EVIDENCE] = standing
                error = standing.finding
        finding = error if isinstance(error, Finding) else item.stash.get(_EVIDENCE, Evidence()).finding
        result = error.result if isinstance(error, RanElsewhere) else self._result_of(item, error)
        result.seconds = round(progress.seconds, 3)
        result.run = self._run_of(result)
        if not self._replacement and (result.kind == POISONED or sticky_cuda_error()):
            job = [*map(collection.identity, self._selection.job)]
            self._replacement = ReplacementProcess(self.options, self._earlier, job)
        try:
            self._record_with_facts(item, result, finding)
        except UsageError as unwritable:
            self.stop(unwritable)
        call.excinfo = None  # pytest would spend its time on a traceback that nobody is shown
        report = yield
        show_result(report, item, result)
        return report

    def _result_of(self, item: pytest.Item, error: BaseException | None) -> Result:
        evidence = item.stash.get(_EVIDENCE, Evidence())
        result = result_of(self.plan.checks[item.nodeid], evidence, error, replayed=self.options.replay is not None)
        if result.kind in IN_THE_SCORES:
            result.hint = self._metadata_hints.get(collection.target_of(item), result.hint)
        if self._server and (sent := self._waiting_checks.progress_of(item).add_sent(self._server.take_sent())):
            result.details[SENT] = asdict(sent)
        if self._subject and self._subject.commands:
            result.details[STARTS] = self._subject.commands.starts
            if result.has_a_verdict and self.options.command:
                result.details[EXERCISED] = self._subject.commands.exercise.to_json()
        item.stash[_EVIDENCE] = Evidence()
        if error:  # pytest keeps the last exception, whose frames would keep this model in memory beside the next
            traceback.clear_frames(error.__traceback__)
        result.run = self._run_so_far()
        self._acceptance.explain(result)
        add_to_result(result, self._waiting_checks.progress_of(item).tape)
        return result

    def _run_of(self, result: Result) -> dict[str, Any]:
        """A replacement process may have learned the release of an engine that this process never started."""
        if release := result.run["environment"].get(result.engine):
            self._releases[result.engine] = release
        return self._run_so_far()

    def _prepare(self) -> None:
        """Find what is wrong with the user's input before any check runs or any earlier result is moved."""
        selection = self._selection
        if error := self.error or selection.error:
            raise UsageError(error)
        if not selection.job:
            return self._begin(Plan())
        if self._relay:
            self._relay.plan([*selection.identities().values()])
        return self._begin(make_plan(self.options, selection, self._loader))

    def _run_so_far(self) -> dict[str, Any]:
        return self.plan.run | {"environment": self.plan.run["environment"] | self._releases}

    def _accepts(self, item: pytest.Item, model_type: str | None, finding: Finding) -> bool:
        versions = self._run_so_far()["environment"]
        issue = self._acceptance.issue_of(collection.identity(item), model_type, finding, versions)
        return self._acceptance.accepts(issue)

    def _repeats(self, item: pytest.Item, model_type: str | None, finding: Finding) -> bool:
        """Whether another check has already diagnosed a finding of the same known issue in this model."""
        check = collection.identity(item)
        issue = self._acceptance.issue_of(check, model_type, finding, self._run_so_far()["environment"])
        return issue is not None and self._diagnosed.setdefault((check["model"], issue.id), item) is not item

    def _record_with_facts(self, item: pytest.Item, result: Result, finding: Finding | None) -> None:
        """Record a result with what its script needs. That can run the engine, and Ctrl-C must not cost the finding."""
        try:
            if result.is_finding and self.options.replay is None:
                gathering.add_facts(result, finding, self._subject)
            if result.is_finding and self._server:
                self._server.note_reported(result.details.get("signs", ()))
        finally:
            self._record(item.nodeid, result)

    def _begin(self, plan: Plan) -> None:
        if self._relay:
            self.plan = plan
        else:
            super()._begin(plan)
            self._tapes.keep_in(self.options.out)

    def _record(self, nodeid: str, result: Result) -> None:
        if self._relay:
            self._relay.add(result)
            self._count(nodeid, result)
        else:
            super()._record(nodeid, result)

    def _record_interrupted(self) -> None:
        """The check that was under way keeps its finding, or else its evidence and the count of its requests."""
        for item in self._selection.checks:
            if item.nodeid not in self._done and (evidence := item.stash.get(_EVIDENCE, None)):
                result = self._result_of(item, KeyboardInterrupt())
                if evidence.finding or evidence.compared or result.details.get(SENT, {}).get("requests"):
                    self._record_with_facts(item, result, evidence.finding)

    def _finish(self, session: pytest.Session) -> None:
        if not self._relay:
            self._tapes.end(is_finished=bool(self._done) and self._done >= self.plan.checks.keys())
            self._record_interrupted()
            self.plan.run = self._run_so_far() if self.plan.run else {}
            super()._finish(session)

    def _close(self) -> None:
        super()._close()
        if self._replacement:
            self._replacement.close()
        if "_loader" in vars(self):
            self._loader.close()
        self._selection.stop_servers()


def _require_capabilities(subject: Subject, needs: Sequence[str]) -> None:
    """Raise ``NotApplicable`` if the loaded model lacks what its engine offers for other models."""
    if subject.target.dtype == ANY_DTYPE:
        return
    for capability in needs:
        if capability != "quantized" and (reason := subject.engine.info.lacks.get(capability)):
            raise NotApplicable(reason)


def _describe(subject: Subject, evidence: Evidence) -> None:
    """Add the facts of the model that known issues match on, and the engine's caveat."""
    if subject.sources.model_type:
        evidence.details["model_type"] = subject.sources.model_type
    if subject.target.dtype != ANY_DTYPE and (tensor_type := subject.sources.given.commonest_type):
        evidence.details[TENSOR_TYPE] = tensor_type
    if subject.caveat:
        evidence.note(subject.caveat)
        evidence.details["caveat"] = subject.caveat


def _describe_the_command(commands: Commands, evidence: Evidence, needs: Sequence[str]) -> None:
    """Add how the check's command differs from the user's. The check of the lossy flags has those in its command."""
    edits = commands.edits
    if "lossy_flags" in needs:
        edits["lossy"] = []
    if sentence := edits_in_words([*edits["samplers"], *edits["lossy"], *edits["mends"]]):
        evidence.details[EDITS] = edits
        evidence.note(sentence)
