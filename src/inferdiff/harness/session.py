"""The pytest hooks of a run that uses the suites: select checks, turn their endings into results, and report."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Generator
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, Protocol

import pytest
import transformers

from inferdiff import cache
from inferdiff.errors import Finding, NotApplicable, NotRun, UsageError
from inferdiff.formats.facts import IN_THE_LOGITS
from inferdiff.harness import collection, preflight, reproducing
from inferdiff.harness.acceptance import Acceptance
from inferdiff.harness.earlier import earlier_inputs, key_of
from inferdiff.harness.environment import environment, missing_device
from inferdiff.harness.evidence import Evidence
from inferdiff.harness.goldens import DEFAULT_FOLDER
from inferdiff.harness.judging import Judge
from inferdiff.harness.loader import Loader
from inferdiff.harness.outcome import result_of
from inferdiff.harness.plan import ANY_DTYPE, Pairing, Target, plan
from inferdiff.harness.recorder import Recorder
from inferdiff.harness.subject import Subject
from inferdiff.harness.texts import list_texts
from inferdiff.options import Options
from inferdiff.report.results import INTERNAL_ERROR, INTERRUPTED, Result
from inferdiff.report.summary import Summary, plural
from inferdiff.report.terminal import format_finding

PLUGIN_NAME = "inferdiff-session"
_EVIDENCE = pytest.StashKey[Evidence]()
_SETUP = pytest.StashKey[float]()


class Relay(Protocol):
    """Takes the results in place of an output folder, where the run is a part of a larger one."""

    def plan(self, checks: list[dict[str, Any]]) -> None: ...

    def add(self, result: Result) -> None: ...


class Session:
    """Results travel on pytest's reports, so under pytest-xdist only the controller writes."""

    def __init__(
        self, options: Options, on_progress: Callable[[int, int, str], None] | None = None, relay: Relay | None = None
    ) -> None:
        self.options = options
        self.error: str | None = None
        """What was wrong with the user's input, if that ended the run."""
        self.summary: Summary | None = None
        self.text = ""
        self._on_progress = on_progress
        self._started = datetime.now(UTC)
        self._relay = relay
        self._earlier = earlier_inputs(options.out) if options.replay is None and not relay else {}
        self._checks: list[pytest.Item] = []
        self._done: set[str] = set()
        self._no_gpu: str | None = None
        self._is_worker = False
        self._subject: Subject | None = None
        self._releases: dict[str, str] = {}
        self._metadata_hints: dict[object, str] = {}

    @cached_property
    def _pairings(self) -> list[Pairing]:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            return plan(self.options)
        except UsageError as error:
            self.error = str(error)
            return []

    @cached_property
    def _measured_for_loss(self) -> dict[Target, Pairing]:
        checks = (item for item in self._checks if collection.identity(item)["check"].startswith("loss_"))
        return {
            target: collection.pairing_of(target, self._pairings)
            for target in filter(None, map(collection.target_of, checks))
        }

    @cached_property
    def _loader(self) -> Loader:
        return Loader(self.options)

    @cached_property
    def _acceptance(self) -> Acceptance:
        return Acceptance(self.options)

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self.options, self._started)

    @cached_property
    def _run(self) -> dict[str, Any]:
        goldens = self.options.goldens or DEFAULT_FOLDER
        own = [*filter(None, [self.options.prompts]), *list_texts(self.options.texts)]
        return {
            "profile": self.options.profile,
            "seed": self.options.seed,
            "prompts": cache.fingerprint("", own)[:12] if own else None,
            "goldens": str(goldens.resolve()) if goldens.is_dir() else None,
            "python": self.options.python,
            "timeout": self.options.timeout,
            "planned": len(self._checks),
            "environment": environment(),
        }

    def judge_for(self, item: pytest.Item) -> Judge:
        target = collection.target_of(item)
        assert target is not None
        if reason := missing_device(target.device):
            raise NotRun(reason)
        pairing = collection.pairing_of(target, self._pairings)
        if target.dtype != "float32" and (only := item.get_closest_marker(collection.FLOAT32_ONLY)):
            raise NotRun(only.args[0] + ("" if pairing.quantized else ": add --dtype float32"))
        self._subject = subject = self._loader.load(
            target, pairing, self._measured_for_loss, runs_weights=self._runs_weights(target.model)
        )
        if subject.release:
            self._releases[target.engine] = subject.release
        if causes := [name for name in subject.differences if name in IN_THE_LOGITS]:
            self._metadata_hints[target] = f"The likely cause is that the {' and '.join(causes)} is not the original's."
        for needed in item.iter_markers(collection.NEEDS) if target.dtype != ANY_DTYPE else ():
            if needed.args[0] != "quantized" and (reason := subject.engine.info.lacks.get(needed.args[0])):
                raise NotApplicable(reason)
        evidence = item.stash.setdefault(_EVIDENCE, Evidence())
        evidence.earlier = self._earlier.get(key_of(collection.identity(item)), [])
        evidence.accepts = partial(self._accepts, item, subject.sources.model_type)
        if subject.sources.model_type:
            evidence.details["model_type"] = subject.sources.model_type
        if subject.caveat:
            evidence.note(subject.caveat)
            evidence.details["caveat"] = subject.caveat
        return Judge(subject, evidence)

    def pytest_configure(self, config: pytest.Config) -> None:
        self._is_worker = hasattr(config, "workerinput")
        for marker in collection.MARKERS:
            config.addinivalue_line("markers", marker)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if collection.TARGET in metafunc.fixturenames:
            collection.parametrize(metafunc, self.options, self._pairings)

    @pytest.hookimpl(trylast=True)  # after -m and -k
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        targets = {item: target for item in items if (target := collection.target_of(item))}
        chosen = [item for item in targets if collection.is_selected(item, self.options)]
        placeholders = set(filter(collection.is_placeholder, items))
        if (targets or placeholders) and not chosen:
            self.error = self.error or preflight.why_no_check(self.options)
        missing = {item: reason for item in chosen if (reason := missing_device(targets[item].device))}
        if missing and not config.option.collectonly:
            reason = next(iter(missing.values()))
            self._no_gpu = f"{reason}, so {plural(len(missing), 'GPU check')} did not run."
            if len(missing) == len(chosen):
                self.error = f"{reason}, so no check ran."
            else:
                chosen = [item for item in chosen if item not in missing]
        dropped = set(targets) - set(chosen)
        config.hook.pytest_deselected(items=[item for item in items if item in dropped])
        kept = (item for item in items if item not in dropped and item not in placeholders)
        items[:] = sorted(kept, key=lambda item: collection.load_order(item, self.options, self._pairings))
        self._checks = [item for item in items if item in targets]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """Find what is wrong with the user's input before any check runs or any earlier result is moved."""
        if session.config.option.collectonly or self._is_worker:
            return
        try:
            if self.error:
                raise UsageError(self.error)
            if self._relay:
                self._relay.plan([self._identity(item) for item in self._checks])
            if self._checks:
                suites = {collection.identity(item)["suite"] for item in self._checks}
                preflight.check_options(self.options, suites, measures_loss=bool(self._measured_for_loss))
            for target in dict.fromkeys(filter(None, map(collection.target_of, self._checks))):
                pairing = collection.pairing_of(target, self._pairings)
                self._loader.prepare(pairing, target.device, runs_weights=self._runs_weights(target.model))
            if self._checks and not self._relay:
                self._recorder  # noqa: B018 (takes the folder)
        except UsageError as error:
            self._stop(error)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._on_progress and collection.target_of(item):
            named = collection.identity(item)
            self._on_progress(len(self._done), len(self._checks), f"{named['dtype']} {named['suite']}/{named['check']}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo.value if call.excinfo else None
        if call.when == "setup" and error is None:
            item.stash[_SETUP] = call.duration
        if not collection.target_of(item) or call.when == "teardown" or (call.when == "setup" and error is None):
            return (yield)
        if isinstance(error, UsageError):
            self._stop(error)
        evidence = item.stash.get(_EVIDENCE, Evidence())
        result = result_of(self._identity(item), evidence, error, replayed=self.options.replay is not None)
        if result.kind in ("scores", "beam-score", "choice"):
            result.hint = self._metadata_hints.get(collection.target_of(item), result.hint)
        item.stash[_EVIDENCE] = Evidence()
        if error:  # pytest keeps the last exception, whose frames would keep this model in memory beside the next
            traceback.clear_frames(error.__traceback__)
        result.seconds, result.run = round(call.duration + item.stash.get(_SETUP, 0.0), 3), self._run_so_far()
        self._explain(result)
        call.excinfo = None  # pytest would spend its time on a traceback that nobody is shown
        report = yield
        if result.accepted:
            report.outcome, report.longrepr = "skipped", format_finding(result)
            report.wasxfail = f"accepted: {result.known['id']}"
        elif result.is_finding:
            report.outcome, report.longrepr = "failed", format_finding(result)
        elif result.kind == INTERNAL_ERROR:
            report.outcome, report.longrepr = "failed", f"{result.reason}\n{result.details['traceback']}"
        elif result.verdict == "not-run":
            report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1] or 0, result.reason)
        vars(report)["inferdiff"] = asdict(result)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._is_worker and (stored := getattr(report, "inferdiff", None)):
            try:
                self._record(report.nodeid, Result(**stored))
            except UsageError as error:
                self._stop(error)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            if not self._is_worker:
                self._finish(session)
        except UsageError as error:
            self.error, session.exitstatus = str(error), pytest.ExitCode.INTERRUPTED
        finally:
            if "_recorder" in vars(self):
                self._recorder.close()
            if "_loader" in vars(self):
                self._loader.close()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.text:
            terminalreporter.section("inferdiff")
            terminalreporter.write_line("\n".join(filter(None, [self._no_gpu, self.text])))

    def _identity(self, item: pytest.Item) -> dict[str, Any]:
        return collection.identity(item) | {"reference": self.options.reference}

    def _run_so_far(self) -> dict[str, Any]:
        return self._run | {"environment": self._run["environment"] | self._releases}

    def _accepts(self, item: pytest.Item, model_type: str | None, finding: Finding) -> bool:
        versions = self._run_so_far()["environment"]
        issue = self._acceptance.issue_of(collection.identity(item), model_type, finding.kind, finding.reason, versions)
        return self._acceptance.accepts(issue)

    def _explain(self, result: Result) -> None:
        self._acceptance.explain(result)
        if result.is_finding and self.options.replay is None:
            reproducing.add_facts(result, self._subject)

    def _runs_weights(self, model: str) -> bool:
        targets = filter(None, map(collection.target_of, self._checks))
        return any(target.model == model and target.dtype != ANY_DTYPE for target in targets)

    def _stop(self, error: UsageError) -> None:
        self.error = str(error)
        pytest.exit(self.error, returncode=2)

    def _record(self, nodeid: str, result: Result) -> None:
        (self._relay or self._recorder).add(result)
        self._done.add(nodeid)

    def _finish(self, session: pytest.Session) -> None:
        unfinished = [item for item in self._checks if item.nodeid not in self._done]
        evidence = {item: item.stash.get(_EVIDENCE, Evidence()) for item in unfinished}
        if self._relay or not (self._done or any(each.finding for each in evidence.values())):
            return
        for item in unfinished:
            result = result_of(self._identity(item), evidence[item], NotRun("the run stopped before this check"))
            result.kind, result.run = result.kind or INTERRUPTED, self._run_so_far()
            self._explain(result)
            self._record(item.nodeid, result)
        self.summary, self.text = self._recorder.finish()
        if self.options.update_goldens:
            recorded = sum(result.suite == "golden" and result.verdict == "pass" for result in self.summary.results)
            self.text += f"\nRecorded {plural(recorded, 'golden')} in {self.options.goldens or DEFAULT_FOLDER}"
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = self.summary.exit_code
