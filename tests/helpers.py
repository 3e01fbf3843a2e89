"""Run the real suites in this process, with a fault planted in the engine, the reference or both."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from inferdiff.checks import subject
from inferdiff.cli import main
from inferdiff.core.options import Options
from inferdiff.core.results import Result
from inferdiff.engines.transformers.plugin import Transformers
from inferdiff.plugin.launch import run_suites

ROOT = Path(__file__).resolve().parents[1]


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
        mock.patch.object(subject, "TransformersReference", planted(subject.TransformersReference, plant_in_reference)),
    ):
        defaults = {"device": "cpu", "dtypes": [dtype] if dtype else [], "out": Path(out)}
        return run_suites(Options(models=[str(model)], checks=checks, **defaults | options))


def results_of(model, *checks, **options):
    session = session_of(model, *checks, **options)
    assert session.error is None
    return {result.check: result for result in session.summary.results}


def result_of(model, check, **options):
    [result] = results_of(model, check, **options).values()
    return result


def verdicts(results):
    return {check: result.verdict for check, result in results.items()}


def refusal(capsys, *arguments):
    """What the command says as it refuses these arguments."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    errors = capsys.readouterr().err
    assert "Traceback" not in errors
    return errors


def a_result(**changes):
    usual = {"suite": "decoding", "check": "a_check", "model": "tiny:llama", "engine": "transformers", "device": "cpu"}
    return Result(**usual | {"dtype": "float32", "verdict": "pass", "reason": "It agrees."} | changes)


def issue_for(check, **fields):
    """A file with the one known issue ``ours``."""
    entry = {"id": "ours", "engine": "transformers", "versions": "*", "cause": "Planted.", "checks": [check], **fields}
    return "\n".join(["format = 1", "[[issue]]", *(f"{key} = {json.dumps(value)}" for key, value in entry.items())])


def stored(folder):
    return [json.loads(line) for line in (Path(folder) / "results.jsonl").read_text().splitlines()]


def python(*arguments, **keywords):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **keywords)
