"""A real llama-server is recorded without the model's weights, and judged later as a live run would judge it."""

import json
import re
import shutil
import socket
from pathlib import Path
from unittest import mock

import pytest

import inferdiff
from helpers import results_of
from inferdiff.checks.sampling import settings
from inferdiff.cli import main
from inferdiff.core import suspects
from inferdiff.core.results import read_results
from inferdiff.judge import calibration
from inferdiff.models.gguf.file import GgufFile
from inferdiff.reference.sweeps import StreamedReference
from inferdiff.runner import cases
from records import python, refusal, stored
from serving import chat_file, chat_server, llama_server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]
KEY = "sk-only-for-this-test-7c1e"
POOLED, LONG, STREAMED = "pooled_scores_have_no_bias", "long_prompt_matches_the_reference", "streamed_equals_whole"
OVERLAPPING = ("load_equals_alone", "drawn_schedule_equals_alone")
"""On so small a model, it is chance whether their requests are seen to overlap."""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return chat_file(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def server(file):
    with chat_server(file) as running:
        yield running


@pytest.fixture(autouse=True)
def _in_its_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def short(server, tmp_path):
    """A recording of one check."""
    record("tiny:chat", server.url, "--check", LONG, "--seed", 3)
    return tmp_path / "answers.jsonl"


def record(model, url, *flags):
    assert main(["record", str(model), url, "--to", "answers.jsonl", "--device", "cpu", *map(str, flags)]) == 0


def judged(model, *flags):
    """The exit code and the results. Nothing can be sent meanwhile."""
    with mock.patch.object(socket.socket, "connect", side_effect=AssertionError("a recording has no server")):
        code = main(["compare", str(model), "answers.jsonl", "--device", "cpu", "--out", "out", *map(str, flags)])
    return code, {result.check: result for result in read_results(Path("out"))[0]}


def outcomes(results):
    return {
        check: (result.verdict, result.kind, result.cases, result.compared)
        for check, result in results.items()
        if check not in OVERLAPPING
    }


def test_the_checks_of_a_healthy_server_end_as_they_do_live(server, file, tmp_path, capsys):
    checks = ("equals", "match", POOLED, "reply", "tool", "json", "[logit_bias]", "defaults", "greedy", "choices")
    weights = shutil.ignore_patterns("*.safetensors")
    record(
        shutil.copytree(file.parent / "chat", tmp_path / "bare", ignore=weights),
        server.url,
        *(f"--check={check}" for check in checks),
    )
    code, results = judged(file.parent / "chat")
    assert "The server's answers: recorded at 20" in capsys.readouterr().out
    live = results_of(server.url, *checks, reference=str(file.parent / "chat"), dtype=None)
    assert (code, outcomes(results)) == (0, outcomes(live))
    assert {verdict for verdict, *_ in outcomes(results).values()} == {"pass"}
    assert {result.engine for result in results.values()} == {"server"}


def test_a_wrong_rope_base_is_named_from_a_recording_that_had_only_a_header(file, tmp_path):
    header_size = min(tensor.data_offset for tensor in GgufFile(file).tensors.values())
    (tmp_path / "header.gguf").write_bytes(file.read_bytes()[:header_size])
    checks = (POOLED, LONG, STREAMED)
    base = GgufFile(file).setting("rope.freq_base") / 2
    with llama_server(file, "--rope-freq-base", base) as wrong:
        record("header.gguf", wrong.url, *(f"--check={check}" for check in checks))
        live = results_of(wrong.url, *checks, reference=str(file), dtype=None, diagnose=0)
        code, results = judged(file)
        assert python("-I", tmp_path / "out" / results[LONG].repro).returncode == 1
    assert (code, outcomes(results)) == (1, outcomes(live))
    suspect = results[POOLED].diagnosis["suspect"]
    assert (suspect["name"], suspect["estimate"]) == (suspects.ROPE_BASE, pytest.approx(base, rel=0.05))
    assert "also wrong without the feature" in results[STREAMED].hint
    assert "not shrunk" in " ".join(results[LONG].notes)
    [finding] = [line for line in stored(tmp_path / "out") if line["check"] == LONG]
    assert inferdiff.replay(finding) == 1


def test_it_has_what_only_unclear_results_ask_for(server, monkeypatch):
    record("tiny:chat", server.url, "--check", "[top_k]", "--check", "prompts_match")
    monkeypatch.setattr(settings, "_ENOUGH", 10**6)
    monkeypatch.setattr(calibration, "UNUSUAL", calibration.UNUSUAL | {"top-k/median": 0})
    code, results = judged("tiny:chat")
    assert (code, [result.verdict for result in results.values()]) == (0, ["pass", "pass"])
    assert "A closer look found no bias" in " ".join(results["prompts_match_the_reference"].notes)


def test_a_check_that_lacks_one_answer_has_no_verdict(short, monkeypatch):
    monkeypatch.setattr(cases, "drawn", pytest.fail)  # the recording has the drawn cases
    with mock.patch.object(StreamedReference, "sweep", autospec=True, side_effect=StreamedReference.sweep) as sweep:
        assert (judged("tiny:chat", "--memory", "1M")[0], sweep.call_count) == (0, 1)
    fixed = cases.Arguments.fixed
    monkeypatch.setattr(cases.Arguments, "fixed", lambda space: [*fixed(space), {"prompt": [5, 6]}])
    code, results = judged("tiny:chat")
    assert (code, results[LONG].verdict, results[LONG].kind) == (2, "not-run", "undecided")
    assert "the recording does not have" in results[LONG].reason
    code, results = judged("tiny:chat", "--check", STREAMED)
    assert (code, results[STREAMED].reason) == (2, "the recording does not have this check")


def test_an_answer_whose_tokens_spell_the_key_is_left_out(server, tmp_path, monkeypatch, capsys):
    def replies():
        record("tiny:chat", server.url, "--check", "logprobs_equal")
        lines = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()[1:])
        (tmp_path / "answers.jsonl").unlink()
        return [line["answer"]["exchange"]["response"]["choices"][0] for line in lines if "exchange" in line["answer"]]

    whole = replies()
    monkeypatch.setenv("INFERDIFF_API_KEY", "-".join(re.findall("[A-Za-z]+", whole[0]["content"])))
    assert len(replies()) < len(whole)
    assert "whose tokens spell the API key" in capsys.readouterr().out


def test_what_does_not_fit_the_recording_is_refused(short, file, tmp_path, capsys):
    def refused(model="tiny:chat", *flags):
        return refusal(capsys, "compare", model, short, "--device", "cpu", "--out", "out", *flags)

    assert "recorded with --seed 3, so it cannot be judged with 0" in refused("tiny:chat", "--seed", 0)
    (tmp_path / "prompts.txt").write_text("The ferry")
    assert "recorded without --prompts" in refused("tiny:chat", "--prompts", "prompts.txt")
    other = shutil.copytree(file.parent / "chat", tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages }}")
    assert "was recorded for, which is tiny:chat: digest of its chat template" in refused(other)
    assert "is judged against its model" in refusal(capsys, "check", short)
    whole = short.read_text()
    header, *lines = whole.splitlines(keepends=True)
    for text, words in (
        (header + "".join(lines[:-1]), "is cut off, or has been changed"),
        (whole.replace("-0.", "-1.", 1), "is cut off, or has been changed"),
        (header[:200], "line 1 is damaged"),
        (json.dumps(json.loads(header) | {"asked": 1}), "line 1 is damaged"),
        (whole.replace('"format":2', '"format":3'), "has format 3; this inferdiff reads up to 2"),
    ):
        short.write_text(text)
        assert words in refused()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("URL --seed 1", "--seed needs the model"),
        ("tiny:chat URL --sequences 2", "leave out --sequences"),
        ("tiny:chat URL --suite soak", "cannot be recorded"),
        ("tiny:llama URL", "is not the model that"),
        (f"tiny:chat URL -- llama-server --api-key {KEY}", "takes no launch command"),
    ],
)
def test_a_refused_recording_leaves_no_file(arguments, words, server, tmp_path, capsys):
    assert words in refusal(capsys, "record", "--to", "answers.jsonl", *arguments.replace("URL", server.url).split())
    assert list(tmp_path.iterdir()) == []
