"""From a run's options and its planned checks to the questions that it must answer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from inferdiff.core.options import SUITES, Options
from inferdiff.core.questions import Question
from inferdiff.core.target import ANY_DTYPE
from inferdiff.engines.mixins import RunsElsewhere
from inferdiff.engines.pairing import Pairing

Checks = Sequence[Mapping[str, Any]]
"""The planned checks. Each has the fields of a result, and ``compares_output``."""


@dataclass(frozen=True)
class Readers:
    """The checks that read the user's files, as ``suite/check``, by the option that names the file."""

    meant: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Those that the file is meant for."""
    others: Mapping[str, Sequence[str]] = field(default_factory=dict)


def questions(
    options: Options, pairings: Sequence[Pairing], planned: Checks, readers: Readers, *, narrowed: bool
) -> list[Question]:
    """All questions of a run. ``narrowed`` says whether pytest's own options have left out checks."""
    narrowed = narrowed or options.chooses_checks
    general = list(of_the_run(options, planned, readers))
    asked = list(general)
    for pairing in pairings:
        fields = {"model": pairing.model, "engine": pairing.engine}
        title = f"{pairing.model} in {pairing.engine}"
        its_checks = [check for check in planned if Question(title, fields).concerns(check)]
        is_named = _is_named(pairing, options)
        if is_named and (its_checks or not _only_stands_for_its_quantizations(pairing, options)):
            output = not narrowed or any(check["compares_output"] for check in its_checks)
            asked.append(Question(f"The output of {title}" if output else title, fields, output=output))
            for question in general:
                if len(pairings) > 1 and any(map(question.concerns, its_checks)):
                    what = f"{question.what} for {title}"
                    asked.append(replace(question, what=what, fields=question.fields | fields, if_applicable=True))
        if "plain_run" in pairing.offers:
            asked += _of_the_plain_run(its_checks)
        asked += of_one_model(options, pairing.model, pairing.engine, its_checks, readers, named=is_named)
    return asked


def of_the_run(options: Options, planned: Checks, readers: Readers) -> Iterator[Question]:
    """The questions that any model can answer."""
    for suite in SUITES:
        if options.names(suite):
            yield Question(f"--suite {suite}", {"suite": suite})
    for text in options.checks:
        yield Question(f"--check {text}", names=[text])
    if any(check["dtype"] != ANY_DTYPE for check in planned):
        for dtype in options.dtypes:
            yield Question(f"--dtype {dtype}", {"dtype": dtype})
    if not options.names_models:
        output = any(check["compares_output"] for check in planned)
        for engine in options.engines:
            yield Question(f"--engine {engine}", {"engine": engine}, output=output)
    yield from _files(options, planned, readers)
    if "budget" not in options.from_settings:
        yield from _budgets(options, readers)


def _of_the_plain_run(planned: Checks) -> Iterator[Question]:
    """Plain sense also judges a server's output, but it cannot stand in for the reference that the run names."""
    question = Question("The comparison with the plain run", {"suite": "launch"}, output=True)
    if any(question.concerns(check) and check["compares_output"] for check in planned):
        yield question


def of_one_model(
    options: Options, model: str, engine: str, planned: Checks, readers: Readers, *, named: bool
) -> Iterator[Question]:
    """The questions of budgets and prompts, which hold for every model that runs, named by the user or not."""
    general = list(_budgets(options, readers))
    if options.prompts:
        general.append(Question("--prompts", names=readers.meant["prompts"], whole=True))
    fields = {"model": model, "engine": engine}
    for question in general:
        own = replace(question, what=f"{question.what} for {model} in {engine}", fields=fields, if_started=not named)
        if any(map(own.concerns, planned)):
            yield own


def _files(options: Options, planned: Checks, readers: Readers) -> Iterator[Question]:
    """A file that the user gave must be read. One from the settings counts only in a run that has its check."""
    files = {
        "prompts": options.prompts,
        "text": options.texts,
        "code": options.code,
        "parallel": options.parallel,
        "goldens": options.goldens or options.update_goldens,
        "lora": options.lora,
    }
    for option, file in files.items():
        if not file:
            continue
        question = Question(f"--{option}", names=readers.meant[option])
        if any(map(question.concerns, planned)):
            yield question
        elif option not in options.from_settings:
            any_reader = [*question.names, *readers.others.get(option, ())]
            yield replace(question, names=any_reader, whole=option == "prompts")


def _budgets(options: Options, readers: Readers) -> Iterator[Question]:
    """Exact matches are measured on code, and every other loss on text."""
    for name in dict(options.budget):
        yield Question(f"--budget {name}", names=readers.meant["code" if name == "exact" else "text"])


def _is_named(pairing: Pairing, options: Options) -> bool:
    """Whether the user named this model. ``--suite quantization`` alone adds quantizations that nobody has named."""
    return (options.names_models or bool(options.command)) and (
        bool(options.quantize) or pairing.model in options.models or isinstance(pairing.plugin, RunsElsewhere)
    )


def _only_stands_for_its_quantizations(pairing: Pairing, options: Options) -> bool:
    return (
        options.names("quantization") and not options.quantize and options.reference is None and not pairing.quantized
    )
