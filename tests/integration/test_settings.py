"""Options in pyproject.toml."""

import argparse
from pathlib import Path

import pytest

from inferdiff.cli import main
from inferdiff.core.options import Options
from inferdiff.settings.flags import add_flags, from_flags
from records import ROOT, refusal, stored


@pytest.fixture
def settle(tmp_path, monkeypatch):
    """Writes settings one folder above the working one."""
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir(tmp_path / "deep")
    return lambda text, **how: (tmp_path / "pyproject.toml").write_text(f"[tool.inferdiff]\n{text}", **how)


def options_of(*arguments, without=()):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", dest="inferdiff_models", action="append")
    parser.add_argument("--reference", dest="inferdiff_reference")
    add_flags(parser.add_argument, without=without)
    return from_flags(parser.parse_args(arguments))


def test_settings_take_what_flags_take_and_paths_start_at_their_file(settle, tmp_path):
    (tmp_path / "tuned").mkdir()
    settle(
        'model = ["tuned::q4_0", "acme/big"]\r\ndtype = "BF16"\r\nsuite = []\r\nseed = 7\r\ndiagnose = 0\r\n'
        'known_issues = ["ours.toml"]\r\nparallel = ["a.en", "/b.de"]\r\nsource-template = "to German: {} "\r\n'
        'budget = { kl = 1e-5, exact = "2%" }',
        encoding="utf-8-sig",
    )
    options = options_of()
    assert options.models == (f"{tmp_path}/tuned::q4_0", "acme/big")
    assert (options.dtypes, options.suites, options.seed, options.diagnose) == (("bfloat16",), Options.suites, 7, 0)
    assert (options.known_issues, options.parallel) == ((tmp_path / "ours.toml",), [tmp_path / "a.en", Path("/b.de")])
    assert (options.source_template, options.budget) == ("to German: {} ", (("kl", 1e-5), ("exact", 0.02)))


@pytest.mark.parametrize(("text", "size"), [("800M", 8e8), ("8g", 8e9), ("1.5 GB", 1.5e9), ("2GiB", 2**31)])
def test_a_size_is_read_as_people_write_it(text, size, settle):
    settle(f'memory = "{text}"')
    assert options_of().memory == size


def test_a_flag_replaces_its_setting_but_adds_to_what_is_accepted(settle):
    settle('dtype = ["float32", "float16"]\naccept = "one"\nseed = 7\nprofile = "nightly"')
    options = options_of("--dtype", "bf16", "--accept", "two", "--seed", "0")
    assert (options.dtypes, options.accept, options.seed) == (("bfloat16",), ("one", "two"), 0)
    assert options.settings_note.endswith("pyproject.toml: profile.")


def test_a_setting_counts_only_where_its_flag_would(settle):
    settle('quantize = "q4_0"\nmodel = "small.gguf"\nreference = "acme/big"')
    assert options_of(without=["quantize"]).quantize == ()
    assert (options_of().reference, options_of("--model", "tiny:llama").reference) == ("acme/big", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("acept = []", "Did you mean accept?"),
        ('dtypes = ["float32"]', "Did you mean dtype?"),
        ('dtype = "float23"', "dtype: 'float23' is none of float32,"),
        ("seed = -1", "seed: '-1' is not a seed"),
        ('memory = "8"', "memory: '8' is not a size"),
        ('memory = "0G"', "memory: '0G' is not a size"),
        ("seed = true", "seed: True is not a number"),
        ("prompts = 3", "prompts: 3 is not a text in quotes"),
        ('out = ""', "out: '' is not a text in quotes"),
        ('device = ["cpu", "cuda"]', "device: it takes one value"),
        ('parallel = "a.en"', "parallel: it takes a list of 2"),
        ("budget = { perplexity = 0.05 }", "this budget is a ratio"),
        ('known-issues = "a"\nknown_issues = "b"', "known-issues twice"),
        ('python = "./python"', "Use the flag --python."),
        ("update-goldens = true", "could never fail"),
        ("format = 2", "Upgrade it."),
    ],
)
def test_bad_settings_are_refused_with_their_file(text, message, settle, capsys, tmp_path):
    settle(text)
    said = refusal(capsys, "check", "tiny:llama")
    assert message in said
    assert str(tmp_path / "pyproject.toml") in said


NARROW = 'check = "[dynamic]"\ndtype = "float32"\ndevice = "cpu"\nout = "kept"\nbudget = { kl = 0.1 }'


def test_the_command_follows_the_settings_and_says_so(settle, tmp_path, capsys):
    settle(NARROW)
    assert main(["check", "tiny:llama"]) == 0
    assert [result["check"] for result in stored(tmp_path / "kept")] == ["cache_equals_no_cache[dynamic]"]
    assert "pyproject.toml: check, device, dtype, budget, out." in capsys.readouterr().out


def test_pytest_takes_its_models_from_the_settings(pytester):
    pytester.makepyprojecttoml(f'[tool.inferdiff]\nmodel = "tiny:gpt2"\n{NARROW}')
    pytester.runpytest_subprocess(ROOT / "suites").assert_outcomes(passed=1)
    assert [result["model"] for result in stored(pytester.path / "kept")] == ["tiny:gpt2"]
