"""Without a local model: a real llama-server against another, against its record and against itself."""

import json
from unittest import mock

import pytest

from helpers import result_of, session_of
from inferdiff.checks import baseline
from inferdiff.cli import main
from serving import llama_server, proxy

pytestmark = pytest.mark.slow
BASELINE, OWN = "scores_match_the_baseline", "decoding_equals_prefill"


@pytest.fixture(scope="module")
def record(bpe_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "before.jsonl"
    assert main(["record", bpe_server.url, "--to", str(path), "--sequences", "4"]) == 0
    return path


def against(before, url):
    return result_of(url, BASELINE, reference=str(before), dtype=None)


def test_a_server_matches_its_own_record(bpe_server, record, tmp_path, capsys):
    assert main(["compare", str(record), bpe_server.url, "--out", str(tmp_path)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "no more than the baseline does from itself" in printed
    assert "chat (needs a run without a baseline)" in printed


def test_a_wrong_rope_base_differs_from_a_record_and_from_a_server(bpe_file, bpe_server, record):
    with llama_server(bpe_file, "--rope-freq-base", 5000) as wrong:
        with mock.patch.object(baseline, "_SEQUENCES", 2):
            of_two_servers = against(bpe_server.url, wrong.url)
        for result in (against(record, wrong.url), of_two_servers):
            assert (result.verdict, "inferdiff compare FILE.gguf" in result.hint) == ("diverged", True)


def test_other_kernels_are_no_finding(bpe_file, record):
    with llama_server(bpe_file, "--flash-attn", "on") as other:
        result = against(record, other.url)
    assert result.verdict == "pass" or "Only a reference tells whether that is rounding" in result.reason


def test_a_baseline_that_fails_is_no_finding_of_the_candidate(bpe_server):
    def fails(exchange):
        return (500, "{}", {}) if exchange.body.get("max_tokens", 0) > 4 else None

    with proxy(bpe_server.url, fails) as url:
        result = against(url, bpe_server.url)
    assert (result.verdict, "the baseline failed" in result.reason) == ("not-run", True)


def test_a_record_of_another_vocabulary_or_origin_is_refused(bpe_server, record, tmp_path):
    entry = json.loads(record.read_text().splitlines()[0])
    (other := tmp_path / "other.jsonl").write_text(json.dumps(entry | {"server": {"vocabulary": 7}}))
    assert "different models" in session_of(bpe_server.url, reference=str(other), dtype=None).error
    other.write_text(json.dumps({name: entry[name] for name in ("prompt_token_ids", "token_ids", "logprobs")}))
    assert "not from `inferdiff record`" in session_of(bpe_server.url, reference=str(other), dtype=None).error


def test_decoding_that_differs_from_prefill_is_found(bpe_server):
    def loses_a_token_while_decoding(exchange):
        return (
            exchange.forward(prompt=[*exchange.body["prompt"][1:], 40])
            if exchange.body.get("max_tokens", 0) > 4
            else None
        )

    assert not result_of(bpe_server.url, OWN, dtype=None).is_finding
    with proxy(bpe_server.url, loses_a_token_while_decoding) as url:
        assert result_of(url, OWN, dtype=None).verdict == "diverged"
