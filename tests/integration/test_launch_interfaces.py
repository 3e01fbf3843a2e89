"""A real llama-server's command in a finding's script, in pytest and in ``assert_agree``."""

import shlex

import psutil
import pytest

import converted
import inferdiff
from inferdiff.cli import main
from inferdiff.cli.releases.findings import options_of
from inferdiff.core.results import read_results
from inferdiff.report import repro
from reproducing import require_readable, shell_exits
from serving import chat_file, llama_server
from without_torch import ATTEMPT, without_torch

pytestmark = pytest.mark.slow
KEY = "sk-0123456789abcdefghij"
WRONG_ROPE = ["--rope-freq-base", "100"]
ENGINE = ["--against", "engine"]
TEXT = ["--check", "plain_run[text]"]
LINES = 90
"""A script that starts its server is that much longer."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_file(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def command(model):
    return [str(converted.worker("llamacpp").with_name("llama-server")), "-m", str(model), "-t", "1", "-c", "1024"]


@pytest.fixture(autouse=True)
def no_server_is_left(model):
    yield
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    assert [words for words in commands if str(model) in words] == []


@pytest.fixture(scope="module")
def out(command, model, tmp_path_factory):
    """The folder of a run with two findings. Its command names the model by a relative path."""
    folder = tmp_path_factory.mktemp("out")
    relative = [model.name if word == str(model) else word for word in command]
    flags = [*WRONG_ROPE, "--chat-template", "gemma", "-np", "2", "--api-key", KEY, "--hf-token", KEY]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(model.parent)
        checks = [*TEXT, "--check", "template_matches"]
        assert main(["check", "--out", str(folder), *ENGINE, *checks, "--", *relative, *flags]) == 1
    return folder


def test_a_script_starts_the_shortest_command_and_passes_on_a_right_server(out, model, monkeypatch):
    results, _ = read_results(out)
    with llama_server(model) as right:
        monkeypatch.setenv("LLAMA_API_KEY", KEY)  # the script's server must not demand it
        for finding, flag in zip(results, ("--chat-template gemma", "--rope-freq-base 100"), strict=True):
            script = out / finding.repro
            require_readable(script, LINES)
            assert f"-c 1024 {flag} --host" in script.read_text()
            shell_exits(1, repro.command(finding, out))
            shell_exits(0, repro.command(finding, out), right.url)
    assert [file for file in out.rglob("*.*") if KEY in file.read_text()] == []


def test_a_replay_takes_the_mended_command_and_else_the_one_that_showed_the_finding(out, command):
    of_the_template, of_the_rope = read_results(out)[0]
    assert "--chat-template" not in options_of(repro.to_replay(of_the_rope)).command
    shell_exits(0, repro.command(of_the_template, out), *command, "--api-key", KEY, has_inferdiff=True)
    assert main(["bisect", str(out), "--test", "--finding", "template"]) == 1


def test_the_replay_of_a_loss_keeps_its_budget(command, tmp_path):
    budget = ["--check", "lossy", "--budget", "kl=1e-12", "--windows", "8"]
    assert main(["check", "--out", str(tmp_path), *ENGINE, *budget, "--", *command, "-c", "256", "-ctk", "q4_0"]) == 1
    finding = repro.to_replay(read_results(tmp_path)[0][0])
    assert (inferdiff.replay(finding), inferdiff.replay(finding, command)) == (1, 0)


def test_a_path_counts_as_exercised_only_for_the_check_that_judges_it(command, tmp_path):
    checks = [*TEXT, "--check", "plain_run[cache]"]
    flags = ["-np", "2", "--cache-ram", "64"]
    assert main(["check", "--out", str(tmp_path), *ENGINE, *checks, "--", *command, *flags]) == 0
    text, cache = (set(result.details["exercised"]["flags"]) for result in read_results(tmp_path)[0])
    assert ("--model" in text, "--parallel" in text | cache, cache - text) == (True, False, {"--cache-ram"})


def pytest_on(command, *more, cwd):
    plugins = "--disable-plugin-autoload", "-p", "inferdiff.plugin", "-p", "xdist.plugin"
    options = "--inferdiff", "--inferdiff-command", shlex.join(command), "--inferdiff-check=template_matches"
    ended = without_torch("pytest", *plugins, *options, "--inferdiff-against=engine", *more, cwd=cwd)
    assert (ATTEMPT in ended.stdout, KEY in ended.stdout) == (False, False), ended.stdout
    return ended


def test_pytest_checks_a_command_once_under_either_marker(command, tmp_path):
    assert "1 passed" in pytest_on(command, "-m", "cpu", cwd=tmp_path).stdout
    wrong = pytest_on([*command, "--chat-template", "gemma", "--api-key", KEY], "-m", "gpu", cwd=tmp_path)
    assert (wrong.returncode, "It needs --chat-template gemma" in wrong.stdout) == (1, True)


def test_pytest_refuses_a_command_for_several_workers(command, tmp_path):
    ended = pytest_on(command, "-n", 2, cwd=tmp_path)
    assert (ended.returncode, "starts one server" in ended.stdout) == (4, True)


def test_assert_agree_takes_a_command(command):
    agreement = inferdiff.assert_agree(None, [*command, "--temp", "0.6"], options=[*ENGINE, *TEXT])
    assert agreement.positions > 100
    assert any(note.startswith("Flags not tested: --temp 0.6") for note in agreement.notes)
    with pytest.raises(ValueError, match="did not start"):
        inferdiff.assert_agree(None, [*command, "--no-such-flag"], options=ENGINE)


def test_assert_agree_takes_a_reference_for_a_command_or_a_url(command, model, tmp_path):
    options = ["--check", "prompts_match"]
    prompts = ["The ferry leaves at", [{"role": "user", "content": "Name a river."}]]
    with pytest.raises(AssertionError, match="It needs --rope-freq-base 100"):
        inferdiff.assert_agree(model, [*command, *WRONG_ROPE], options=[*options, "--out", tmp_path])
    [finding], _ = read_results(tmp_path)
    shell_exits(1, repro.command(finding, tmp_path))
    with llama_server(model) as server:
        assert inferdiff.assert_agree(model, server.url, prompts=prompts, options=options).positions >= 8
        shell_exits(0, repro.command(finding, tmp_path), server.url)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"candidate": "llama-server -m model.gguf"}, TypeError, "a command as a list of words"),
        ({"candidate": ["llama-server", "-c", 512]}, TypeError, "a list of strings"),
        ({"candidate": []}, ValueError, "empty"),
        ({"options": "--suite launch"}, TypeError, "a list of strings"),
        ({"options": ["--against", "luck"]}, ValueError, "In options, argument --against"),
        ({"prompts": [[1, 2]]}, ValueError, "a text or a conversation"),
        ({"new_tokens": 4}, ValueError, "no new_tokens"),
    ],
)
def test_assert_agree_names_what_is_wrong_with_a_server(arguments, error, message):
    with pytest.raises(error, match=message):
        inferdiff.assert_agree(**{"reference": None, "candidate": ["llama-server"]} | arguments)
