"""Run a stored finding again, under any interpreter."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from inferdiff.core import tags
from inferdiff.core.errors import UsageError
from inferdiff.core.launch import Role
from inferdiff.core.options import ACCEPTED_FLAG, DTYPES, FLOAT8, INTEGER_DTYPES, Options
from inferdiff.core.results import INTERRUPTED, SHOWN_BY, Result, read_results
from inferdiff.core.scratch import Scratch
from inferdiff.core.words import printable
from inferdiff.engines.server.programs import read_command
from inferdiff.report.summary import Summary

_LISTED = 12


@dataclass(frozen=True)
class Trial:
    """What one try of a finding gave, in the words of ``git bisect``."""

    outcome: Literal["good", "bad", "skip"]
    reason: str
    result: Result | None = None


def label(result: Result) -> str:
    return f"{result.name} {result.model} {result.engine} {result.device} {result.dtype}"


def choose(path: Path, wanted: Sequence[str]) -> Result:
    """The one finding whose label has each of the texts. Of one finding in several dtypes, the most precise."""
    results, _ = read_results(path)
    findings = [result for result in results if result.is_finding]
    if not findings:
        raise UsageError(f"{path} holds no finding.")
    matching = [finding for finding in findings if all(text in label(finding) for text in wanted)]
    # Whole words come first, so that tiny:mamba can be chosen beside tiny:mamba2.
    for text in wanted:
        as_a_word = [finding for finding in matching if text in (finding.check, *label(finding).split())]
        matching = as_a_word or matching
    if len({(finding.name, finding.model, finding.engine, finding.device) for finding in matching}) == 1:
        return min(matching, key=lambda finding: finding.dtype != "float32")
    labels = list(dict.fromkeys(printable(label(finding)) for finding in matching or findings))
    trouble = "Several findings match" if matching else f"No finding matches {' and '.join(map(repr, wanted))}"
    lines = [f"{trouble}. Choose one with --finding TEXT:", *labels[:_LISTED]]
    if len(labels) > _LISTED:
        lines.append(f"and {len(labels) - _LISTED:,} more")
    raise UsageError("\n  ".join(lines))


def options_of(finding: Mapping[str, Any]) -> Options:
    """The options that run one check on the input that a finding stored."""
    run = finding.get("run", {})
    return Options(
        models=[finding["model"]],
        suites=[finding["suite"]],
        checks=[finding["check"]],
        engines=[finding["engine"]],
        device=finding["device"],
        reference=finding.get("reference"),
        python=run.get("python"),
        timeout=run.get("timeout", Options.timeout),
        dtypes=[finding["dtype"]] if finding["dtype"] in (*DTYPES, *INTEGER_DTYPES, FLOAT8) else (),
        profile=run.get("profile", "quick"),
        seed=run.get("seed", 0),
        goldens=Path(run["goldens"]) if finding["suite"] == "golden" and run.get("goldens") else None,
        server_args=run.get("server_args"),
        command=finding.get("details", {}).get(SHOWN_BY) or run.get("command", ()),
        budget=[*run.get("budget", {}).items()],
        windows=run.get("windows"),
        texts=[*map(Path, run.get("texts", ()))],
        against=run.get("against"),
        accept=[f"{ACCEPTED_FLAG}{name}" for name in run.get("accepted_flags", ())],
        served_model=run.get("served_model"),
        temperature=run.get("temperature"),
        lora=Path(run["lora"]) if run.get("lora") else None,
        trust_remote_code=run.get("trust_remote_code") is True,
        replay=finding.get("input") or {},
    )


def in_its_folder(run: Mapping[str, Any]) -> contextlib.AbstractContextManager[object]:
    """A context in which the relative paths of a stored command mean what they meant in its run, if that ran here."""
    folder = run.get("folder")
    return contextlib.chdir(folder) if folder and os.path.isdir(folder) else contextlib.nullcontext()  # noqa: PTH112 (never raises)


def summary_of(options: Options) -> Summary:
    """The summary of a run with these options, which makes no diagnosis and keeps no files."""
    from inferdiff.plugin.launch import run_suites

    with Scratch() as scratch:
        session = run_suites(replace(options, out=scratch, diagnose=0))
    if session.error:
        raise UsageError(session.error)
    if session.summary is None or any(result.kind == INTERRUPTED for result in session.summary.results):
        raise KeyboardInterrupt  # pytest has caught it, and a search must not go on to the next release
    return session.summary


def replayed(finding: Mapping[str, Any], command: Sequence[str]) -> Summary | None:
    """Run a finding's check again, with ``command`` in place of its own if one is given.

    There is nothing to run if the finding is about lossy flags, and that command has none.
    """
    options = options_of(finding)
    if not command:
        with in_its_folder(finding.get("run", {})):
            return summary_of(options)
    if not options.command:
        raise UsageError("This finding is not of a launch command, so it takes none.")
    if isinstance(command, str):
        raise UsageError("A command is a list of words, as shlex.split gives it.")
    options = replace(options, command=command[1:] if command[0] == "--" else command)
    is_about_a_loss = tags.LOSSY_FLAGS in finding.get("details", {}).get("signs", ())
    if is_about_a_loss and not read_command(options.command)[1].having(Role.LOSSY):
        return None
    return summary_of(options)


def trial(options: Options, check: str, kind: str | None) -> Trial:
    """Run one check, and say how it went.

    It is good only if the check passed, and bad only if it found this kind of fault: another may hide the one sought.
    """
    try:
        results = [result for result in summary_of(options).results if result.check == check]
    except UsageError as error:
        return Trial("skip", str(error))
    if not results:
        return Trial("skip", f"the check {check} did not run")
    result = results[0]
    if result.verdict == "pass":
        return Trial("good", result.reason, result)
    if not result.is_finding:
        return Trial("skip", result.reason, result)
    if kind and result.kind != kind:
        return Trial("skip", f"it fails in another way ({result.kind}, not {kind}): {result.reason}", result)
    return Trial("bad", result.reason, result)


def retry(finding: Result, python: str | None) -> Trial:
    with in_its_folder(finding.run):
        return trial(replace(options_of(asdict(finding)), python=python), finding.check, finding.kind)
