"""Run the real suites in this process, with a fault planted in the engine, the reference or both."""

import tempfile
from pathlib import Path
from unittest import mock

from inferdiff.checks import loading
from inferdiff.core.options import Options
from inferdiff.engines.transformers.plugin import Transformers
from inferdiff.plugin.launch import run_suites


def planted(build, plant):
    def build_with_fault(*arguments, **keywords):
        built = build(*arguments, **keywords)
        if plant:
            plant(built)
        return built

    return build_with_fault


def session_of(model, *checks, plant=None, plant_in_reference=None, dtype="float32", **options):
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(Transformers, "load_engine", planted(Transformers.load_engine, plant)),
        mock.patch.object(loading, "load_reference", planted(loading.load_reference, plant_in_reference)),
    ):
        defaults = {"device": "cpu", "dtypes": [dtype] if dtype else [], "out": Path(out)}
        return run_suites(Options(models=[str(model)], checks=checks, **defaults | options))


def results_of(model, *checks, **options):
    session = session_of(model, *checks, **options)
    assert session.error is None, session.error
    return {result.check: result for result in session.summary.results}


def result_of(model, check, **options):
    [result] = results_of(model, check, **options).values()
    return result


def in_the_order_of(checks, results, field):
    """That field of the results, in the order in which their checks were named rather than run."""
    return [getattr(result, field) for text in checks for name, result in results.items() if text in name]


def verdicts(results):
    return {check: result.verdict for check, result in results.items()}
