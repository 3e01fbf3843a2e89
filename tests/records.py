"""Results, known issues and runs of the command, for any test. Nothing here imports torch."""

import json
import subprocess
import sys
from pathlib import Path

from inferdiff.cli import main
from inferdiff.core.results import Result
from inferdiff.runner.questions import Readers

ROOT = Path(__file__).resolve().parents[1]
FORMAT_1 = ROOT / "tests/stored/format-1"
READERS = Readers(
    meant={
        "prompts": ["decoding/prompts_match_the_reference"],
        "text": ["quantization/loss_on_text"],
        "code": ["quantization/loss_on_code_completions"],
        "parallel": ["translation/translations"],
        "goldens": ["golden/output_matches_golden"],
        "lora": ["lora/adapter"],
    },
    others={
        "prompts": ["tokenization/ids_match_on_your_text"],
        "text": ["tokenization/ids_match_on_your_text"],
        "code": ["quantization/loss_on_text"],
    },
)


def a_result(**changes):
    usual = {"suite": "decoding", "check": "a_check", "model": "tiny:llama", "engine": "transformers", "device": "cpu"}
    if changes.get("verdict", "pass") in ("pass", "diverged"):
        usual["compared"] = [{"what": "positions", "against": "the reference model", "count": 40}]
    return Result(**usual | {"dtype": "float32", "verdict": "pass", "reason": "It agrees."} | changes)


def issue_for(check, **fields):
    """A file with the one known issue ``ours``."""
    entry = {"id": "ours", "engine": "transformers", "versions": "*", "cause": "Planted.", "checks": [check], **fields}
    return "\n".join(["format = 1", "[[issue]]", *(f"{key} = {json.dumps(value)}" for key, value in entry.items())])


def stored(folder):
    return [json.loads(line) for line in (Path(folder) / "results.jsonl").read_text().splitlines()]


def refusal(capsys, *arguments):
    """What the command says as it refuses these arguments."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    errors = capsys.readouterr().err
    assert "Traceback" not in errors
    return errors


def python(*arguments, **keywords):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **keywords)
