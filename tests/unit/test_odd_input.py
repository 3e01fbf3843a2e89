"""Names that start with a tilde, deep nesting and long integers get a message, wherever they are read."""

import argparse
import json
from pathlib import Path

import pytest
from hypothesis.database import DirectoryBasedExampleDatabase

from inferdiff import cache, cli
from inferdiff.core.errors import UsageError
from inferdiff.core.results import read_results
from inferdiff.runner.earlier import earlier_inputs, key_of, remember
from inferdiff.settings.flags import add_flags, from_flags
from inferdiff.settings.known import read_issues
from records import a_result
from reporting import finding, write

LONG = "9" * 5000
JSON = {
    "deep": "[" * 1000 + "]" * 1000,
    "less deep": '{"a":' * 400 + "1" + "}" * 400,
    "long": LONG,
    "less long": LONG[:400],
}
TOML = JSON | {"less deep": "{" + "a." * 1000 + "a=1}", "hexadecimal": f"0x{LONG}"}
SAID = "nested more than 100 levels|integer of more than 100 digits"
PATHS = ("out", "prompts", "text", "code", "goldens", "known-issues")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def options_of(*arguments):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_flags(parser.add_argument)
    return from_flags(parser.parse_args(arguments))


def settle(text):
    Path("pyproject.toml").write_text(f"[tool.inferdiff]\n{text}")


def paths_of(options):
    return {options.out, options.prompts, options.code, options.goldens, *options.texts, *options.known_issues}


def test_a_tilde_without_a_user_is_a_part_of_the_name(tmp_path, monkeypatch):
    assert paths_of(options_of(*(f"--{flag}=~reports" for flag in PATHS))) == {Path("~reports")}
    assert options_of("--out=~/reports").out == Path.home() / "reports"
    with pytest.raises(argparse.ArgumentError, match="neither an interpreter"):
        options_of("--python=~reports")
    settle("\n".join(f'{flag} = "~reports"' for flag in PATHS))
    assert paths_of(options_of()) == {tmp_path / "~reports"}
    for name in ("INFERDIFF_SETTINGS", "INFERDIFF_CACHE"):
        monkeypatch.setenv(name, "~reports")
    assert cache.root() == tmp_path / "~reports"
    with pytest.raises(UsageError, match="Cannot read the file ~reports"):
        options_of()


@pytest.mark.parametrize(
    "given", ["seed=N", "windows=N", "timeout=N", "diagnose=N", "budget=kl=N", "device=cuda:N", "out=N", "text=N"]
)
def test_a_long_number_in_a_flag_or_in_quotes(given):
    flag, _, value = given.replace("N", LONG).partition("=")
    with pytest.raises(argparse.ArgumentError) as of_flag:
        options_of(f"--{flag}={value}")
    settle(f'{flag} = "{value}"')
    with pytest.raises(UsageError) as of_setting:
        options_of()
    assert max(len(str(each.value)) for each in (of_flag, of_setting)) < 400


def test_a_name_that_no_file_can_have():
    Path("loop").symlink_to("loop")
    for name in ("loop", "a\\u0000b"):
        settle(f'out = "{name}"')
        with pytest.raises(UsageError, match=r"symbolic links|no path can have"):
            options_of()


@pytest.mark.parametrize("value", TOML.values(), ids=TOML)
def test_settings_and_known_issues(value):
    settle(f"seed = {value}")
    with pytest.raises(UsageError, match=f"pyproject.toml .*({SAID})"):
        options_of()
    Path("known.toml").write_text(f"format = {value}")
    with pytest.raises(UsageError, match=f"known.toml .*({SAID})"):
        read_issues([Path("known.toml")])


def test_a_long_version_in_a_known_issue():
    fields = f'id = "a"\nengine = "server"\ncause = "b"\nchecks = "*"\nversions = ">={LONG}"'
    Path("known.toml").write_text(f"format = 1\n[[issue]]\n{fields}")
    with pytest.raises(UsageError, match="no range of versions"):
        read_issues([Path("known.toml")])


@pytest.mark.parametrize("value", JSON.values(), ids=JSON)
def test_results_and_stored_inputs(value, tmp_path):
    write(tmp_path, a_result(), a_result(details={"odd": "value"}))
    (file := tmp_path / "results.jsonl").write_text(file.read_text().replace('"value"', value).strip())
    with pytest.raises(UsageError, match=f"line 2 .*({SAID})"):
        read_results(tmp_path)
    remember(tmp_path, finding())
    database, key = DirectoryBasedExampleDatabase(tmp_path / "examples"), json.dumps(key_of(vars(finding())))
    database.save(key.encode(), f'{{"format": 1, "failed": 1, "input": {{"prompt": {value}}}}}'.encode())
    database.save(b"checks", value.encode())
    assert [*earlier_inputs(tmp_path).values()] == [[{"prompt": [5]}]]


def test_a_finding_to_replay(capsys):
    deep = []
    for _ in range(1000):
        deep = [deep]
    for value, said in ((deep, "nested more than"), ([10**5000], "integer of more than")):
        assert cli.replay(vars(finding(input={"prompt": value}))) == 2
        assert said in capsys.readouterr().err
