"""What scripts/inferdiff has scripts/setup install, for each kind of command."""

import argparse
import shlex
import shutil
import subprocess

import pytest

from inferdiff.settings.flags import add_flags
from records import ROOT

URL = "http://127.0.0.1:8000"


@pytest.fixture
def level_of(tmp_path):
    """Runs the script beside a scripts/setup that prints its argument."""
    (tmp_path / "scripts").mkdir()
    (tmp_path / "folder").mkdir()
    shutil.copy(ROOT / "scripts/inferdiff", tmp_path / "scripts")
    for name, code in (("scripts/setup", 'echo "$1"; exit 1'), ("dirname", 'echo "${1%/*}"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o755)

    def run(arguments):
        command = [shutil.which("bash"), "scripts/inferdiff", *shlex.split(arguments)]
        ended = subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
        return ended.stdout.strip()

    return run


@pytest.mark.parametrize(
    ("arguments", "level"),
    [
        ("", "server"),
        ("--help", "server"),
        ("sweep --help", "server"),
        (f"check {URL}", "server"),
        (f"check --out folder --minutes=1 {URL} --suite soak --served-model org/name", "server"),
        (f"check {URL} --against itself", "server"),
        (f"check {URL} --engine server", "server"),
        (f"compare {URL} {URL}", "server"),
        (f"compare before.jsonl {URL}", "server"),
        (f"record {URL} --to before.jsonl", "server"),
        ("report folder", "server"),
        ("check --minutes 1 -- llama-server -m model.gguf", "server"),
        ("check --against engine -- vllm serve org/name --quantization fp8 --lora-modules a::b x.parquet", "server"),
        ("check org/name --against=engine -- llama-server -m model.gguf", "server"),
        ("check -- llama-server --against model", "server"),
        (f"check {URL} --prompts prompts.parquet", "parquet"),
        ("check org/name --minutes 1", "check"),
        ("check tiny:llama -- llama-server --help --engine", "engines"),
        ("sweep", "check"),
        ("check --against model -- llama-server -m model.gguf", "engines"),
        ("check --against=model -- llama-server -m model.gguf", "engines"),
        ("check --against=model --minutes 1 -- llama-server -m model.gguf", "engines"),
        ("check --against engine --lora folder -- vllm serve org/name", "engines"),
        ("check --minutes 1 folder", "engines"),
        ("check org/name --engine ctranslate2", "engines"),
        ("check org/name --suite lora", "engines"),
        ("check org/name::q4_0", "engines"),
        (f"check {URL} --lora folder", "engines"),
        (f"compare org/name {URL}", "engines"),
        ("compare before.jsonl rollouts.pt", "engines"),
        ("doctor", "engines"),
    ],
)
def test_a_command_gets_the_least_that_it_needs(level_of, arguments, level):
    assert level_of(arguments) == level


def test_the_script_knows_how_many_values_each_flag_takes(level_of):
    """Or it would take a value for a model, or a model for a value."""
    parser = argparse.ArgumentParser(add_help=False)
    add_flags(parser.add_argument)
    for action in parser._actions:
        flag = action.option_strings[0]
        given = " ".join([flag, *["value"] * (1 if action.nargs is None else action.nargs)])
        assert level_of(f"check {given} tiny:llama") != "server", flag
        assert level_of(f"check {given} {URL}") == "server" or flag in ("--lora", "--quantize"), flag
