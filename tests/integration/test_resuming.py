"""A streamed run that is stopped in a sweep goes on from a real llama-server's answers, unless they may be stale."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import converted
from inferdiff.cli import main
from inferdiff.core.results import ANSWERED, SENT, read_results
from inferdiff.engines.server.process import free_port
from inferdiff.reference.sweeps import StreamedReference
from serving import llama_server, proxy, tiny_file

pytestmark = pytest.mark.slow
KEY = "sk-only-for-this-test-7c1e"
FLAGS = ["--check", "long_prompt", "--memory", "400K", "--device", "cpu", "--diagnose", "0", "--out", "out"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tiny_file("llama", tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(file):
    with llama_server(file) as running:
        yield running


@pytest.fixture(autouse=True)
def _in_its_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def compare(url, *flags):
    return ["compare", "tiny:llama", url, *FLAGS, *flags]


def stop_in_the_first_sweep(arguments):
    """Returns the file that the run leaves."""
    with mock.patch.object(StreamedReference, "sweep", side_effect=KeyboardInterrupt):
        assert main(arguments) == 2
    [kept] = Path("out").glob(".inferdiff-answers-*")
    return kept


def finish(arguments, capsys):
    """The exit code, the result, and the lines that were shown on the way."""
    capsys.readouterr()
    code = main(arguments)
    assert list(Path("out").glob(".inferdiff-answers-*")) == []
    [result], _ = read_results(Path("out"))
    return code, result, capsys.readouterr().err


def test_the_same_command_asks_only_for_the_answer_that_a_kill_has_cut(server, capsys):
    _, fresh, _ = finish(compare(server.url), capsys)
    kept = stop_in_the_first_sweep(compare(server.url))
    kept.write_bytes(kept.read_bytes()[:-20])
    code, result, shown = finish(compare(server.url, "--memory", "450K"), capsys)
    assert (code, result.compared, result.multiples) == (0, fresh.compared, fresh.multiples)
    assert (fresh.details[SENT]["requests"], result.details[SENT]["requests"]) == (3, 1)
    assert "Going on from 2 answers of the server" in shown
    assert "kept from a run that began at 20" in result.notes[-1]
    assert ANSWERED not in fresh.details


def test_a_run_of_something_else_leaves_the_answers(server):
    kept = stop_in_the_first_sweep(compare(server.url))
    main(["check", "tiny:llama", "--check", "cache_equals_no_cache[dynamic]", "--dtype", "float32", "--out", "out"])
    [result], _ = read_results(Path("out"))
    assert (result.engine, result.verdict, kept.exists()) == ("transformers", "pass", True)


def test_a_server_that_was_restarted_with_a_fault_is_asked_again(file, capsys):
    port = free_port()
    with llama_server(file, port=port) as healthy:
        stop_in_the_first_sweep(compare(healthy.url))
    with llama_server(file, "--rope-freq-base", 5000, port=port) as wrong:
        code, result, shown = finish(compare(wrong.url, "--resume"), capsys)
    assert (code, ANSWERED in result.details, "has been restarted since" in shown) == (1, False, True)


def test_a_server_that_shows_no_start_needs_the_users_word(server, capsys):
    def without_the_marker(exchange):
        return exchange.forward(lambda text: text.replace("media_marker", "hidden"))

    with proxy(server.url, without_the_marker) as url:
        stop_in_the_first_sweep(compare(url))
        assert "the same command and --resume" in capsys.readouterr().err
        stop_in_the_first_sweep(compare(url))
        assert "asked again for what a stopped run has kept: this server does not show" in capsys.readouterr().err
        code, result, _ = finish(compare(url, "--resume"), capsys)
    assert (code, result.details[SENT]["requests"]) == (0, 0)


def test_other_options_and_a_damaged_file_start_afresh(server, capsys):
    stop_in_the_first_sweep(compare(server.url))
    kept = stop_in_the_first_sweep(compare(server.url, "--seed", "1"))
    assert "an option differs" in capsys.readouterr().err
    kept.write_text(kept.read_text().replace('"tokens"', '"other"'))
    code, result, shown = finish(compare(server.url, "--seed", "1"), capsys)
    assert (code, result.details[SENT]["requests"], "line 2 is damaged" in shown) == (0, 3, True)


def test_a_launch_command_goes_on_unless_its_files_have_changed(file, capsys):
    model = shutil.copy(file, "model.gguf")
    program = str(converted.worker("llamacpp").with_name("llama-server"))
    arguments = ["check", *FLAGS, "--", program, "-m", model, "-t", "1", "-c", "4096", "--api-key", KEY]
    stop_in_the_first_sweep(arguments)
    os.utime(model, (0, 0))
    assert KEY not in stop_in_the_first_sweep(arguments).read_text()
    assert "a file of its command has changed" in capsys.readouterr().err
    code, result, _ = finish(arguments, capsys)
    assert (code, result.details[SENT]["requests"]) == (0, 0)
