"""``assert_agree`` for a server: the run that ``inferdiff check`` makes, with its summary as the outcome."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from inferdiff.agreement import Agreement, NotCompared
from inferdiff.api import prompts
from inferdiff.core.errors import UsageError
from inferdiff.core.options import AGAINST_MODEL, Options
from inferdiff.core.results import INTERRUPTED
from inferdiff.core.scratch import Scratch
from inferdiff.engines.registry import LAUNCHES
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.plugin.launch import run_suites
from inferdiff.report.references import reference_lines
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_entry, untested_checks
from inferdiff.report.untested_flags import untested_flag_lines
from inferdiff.runner import libraries
from inferdiff.runner.start import options_at_start
from inferdiff.settings.flags import add_flags

__tracebackhide__ = True


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"In options, {message}.")


def check(reference: Any, candidate: Any, given: object, dtype: object, flags: object) -> Agreement | Exception:
    """What ``assert_agree`` returns or raises. A server that is started here has stopped by then."""
    try:
        with Scratch() as scratch, contextlib.ExitStack() as stack:
            words = _words(flags, "options")
            if dtype is not None:
                words.append(f"--dtype={str(dtype).removeprefix('torch.')}")
            if given is not None:
                words.append(f"--prompts={_file_of(prompts.read(given), scratch)}")
            options = _options(reference, candidate, words, scratch / "out")
            if libraries.loads_a_model(options):
                libraries.import_model_libraries()
                from inferdiff.api import untouched  # late: it imports torch

                stack.enter_context(untouched.process())
            run = run_suites(options)
    except UsageError as error:
        return ValueError(str(error))
    if run.error:
        return ValueError(run.error)
    if run.summary is None or any(result.kind == INTERRUPTED for result in run.summary.results):
        raise KeyboardInterrupt  # the run has caught it, and the caller's tests must not go on
    return _outcome(run.summary, None if options.out == scratch / "out" else options.out)


def _words(given: Any, name: str) -> list[str]:
    if not isinstance(given, list | tuple) or not all(isinstance(word, str | os.PathLike) for word in given):
        raise TypeError(f"{name} takes a list of strings, as shlex.split gives it.")
    return list(map(os.fspath, given))


def _file_of(given: prompts.Given, folder: Path) -> Path:
    entries = []
    for index, entry in enumerate(given):
        if not isinstance(entry, PromptEntry):
            raise UsageError(f"prompts[{index}] is token ids. For a server, each prompt is a text or a conversation.")
        entries.append({"prompt" if isinstance(entry.content, str) else "messages": entry.content})
    file = folder / "prompts.jsonl"
    file.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries), encoding="utf-8")
    return file


def _options(reference: Any, candidate: Any, flags: Sequence[str], out: Path) -> Options:
    """The options of ``inferdiff check`` or ``compare`` for these arguments. ``out`` counts unless a flag names one."""
    if not isinstance(reference, str | os.PathLike | None):
        raise TypeError(f"A server's reference is a folder, a file, a hub id or None, not {type(reference).__name__}.")
    if "--" in flags:
        raise UsageError("options holds --. Pass the launch command as the candidate.")
    parser = _Parser(add_help=False, allow_abbrev=False)
    add_flags(parser.add_argument, without=("quantize", "goldens", "update_goldens", "shard"))
    parsed = parser.parse_args(flags, argparse.Namespace(inferdiff_out=out))
    name = None if reference is None else os.fspath(reference)
    if isinstance(candidate, str):
        parsed.inferdiff_models = [candidate]
        parsed.inferdiff_reference = name
    else:
        parsed.inferdiff_command = _words(candidate, "A launch command")
        if not candidate:
            raise UsageError("The launch command is empty.")
        if name is not None:
            parsed.inferdiff_models = [name]
            parsed.inferdiff_against = parsed.inferdiff_against or AGAINST_MODEL
    options = options_at_start(parsed)
    return LAUNCHES.completed(replace(options, device=options.device or "cpu"))  # the server may well fill the GPU


def _outcome(summary: Summary, folder: Path | None) -> Agreement | Exception:
    """``folder`` holds the report, if the caller keeps one."""
    if summary.red:
        return AssertionError("\n\n".join([summary.headline, *(format_entry(group, folder) for group in summary.red)]))
    if summary.incomplete:
        return NotCompared(summary.headline)
    compared = [result for result in summary.results if result.verdict == "pass" and result.output_positions]
    if not compared:
        return NotCompared("No verdict: none of the chosen checks compared the server's output.")
    multiples = [result.largest_multiple for result in compared if result.largest_multiple is not None]
    visible = [result.sensitivity for result in compared if result.sensitivity]
    lines = [*reference_lines(summary.results), *summary.launch, *untested_flag_lines(summary.results)]
    lines += [(f"Not tested, {untested_checks(group)}", group.first.reason) for group in summary.untested]
    return Agreement(
        positions=sum(result.output_positions for result in compared),
        multiple=max(multiples, default=math.nan),
        sensitivity=statistics.median(visible) if visible else math.inf,
        notes=(summary.headline, *(f"{label}: {text}" for label, text in lines), *summary.warnings),
    )
