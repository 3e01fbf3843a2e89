"""With nothing but a URL: what a finding tells of its condition, and which healthy oddities are none."""

import itertools
import re

import pytest

from helpers import result_of, results_of, session_of
from serving import proxy
from toy_server import faults, shared_url

LANGUAGE = "natural_text_scores_as_language"
CONTEXT = "start_of_a_long_context_is_kept"
REPETITION = "output_does_not_repeat_endlessly"
SOAK = "probes_do_not_drift"


def options(model, suite, **more):
    return {"served_model": model, "suites": [suite], "dtype": None, "diagnose": 0} | more


def test_the_summary_names_the_reference_and_a_soak_is_never_in_a_default_run():
    summary = session_of(shared_url(), "streamed_equals", "soak/", served_model=faults.READER, dtype=None).summary
    assert [result.suite for result in summary.results] == ["serving"]
    label, line = summary.coverage[0]
    assert (label, line.startswith("the server itself. It cannot see")) == ("Reference", True)


def test_a_server_that_tells_no_vocabulary_and_does_not_tokenize_gets_ids_that_it_has():
    assert result_of(shared_url(), "cached_prefix", **options(faults.HEALTHY, "serving")).verdict == "pass"


def test_spoiled_weights_are_one_finding():
    results = results_of(shared_url(), **options(faults.WEIGHTS_ARE_SPOILED, "sense"))
    assert re.search("as raw text and .* as the reply in a chat", results[LANGUAGE].reason)
    assert [result.check for result in results.values() if result.verdict != "not-run"] == [LANGUAGE]


def test_a_model_that_reads_only_within_a_chat_is_no_alarm():
    results = results_of(shared_url(), **options(faults.READER_ONLY_OF_CHATS, "sense"))
    assert [result.verdict for result in results.values()] == 3 * ["pass"]
    assert "as the reply in a chat" in results[LANGUAGE].reason


def test_a_lost_context_is_told_with_its_length():
    result = result_of(shared_url(), CONTEXT, **options(faults.FORGETS_ITS_START, "sense"))
    length = int(re.search(r"lost from about (\d+) tokens", result.reason)[1])
    assert 300 < length < 370


def test_recall_that_fades_is_no_alarm_and_is_told():
    result = result_of(shared_url(), CONTEXT, **options(faults.READER_WHOSE_RECALL_FADES, "sense"))
    assert (result.verdict, "recall fades slowly" in result.reason) == ("pass", True)


def test_endless_line_breaks_under_greedy_decoding_alone_are_no_alarm():
    result = result_of(shared_url(), REPETITION, **options(faults.READER_FOND_OF_LINE_BREAKS, "sense"))
    assert (result.verdict, result.generations[0]["text"].strip()) == ("pass", "")


def test_a_loop_that_sampling_keeps_is_a_finding_and_one_that_it_ends_is_none():
    def looping(even_if_sampled):
        def tamper(exchange):
            is_sampled = exchange.body.get("temperature")
            if exchange.body.get("max_tokens", 0) > 40 and (even_if_sampled or not is_sampled):
                return exchange.forward(lambda text: re.sub('"text": "', '"text": "' + 9 * "and so on ", text))
            return None

        with proxy(shared_url(), tamper) as url:
            return result_of(url, REPETITION, **options(faults.READER, "sense")).verdict

    assert (looping(even_if_sampled=True), looping(even_if_sampled=False)) == ("diverged", "pass")


@pytest.mark.parametrize(
    ("check", "condition"),
    [("streamed_equals_whole", "in a stream"), ("drawn_schedule_equals_alone", "with some of these together")],
)
def test_a_wrong_path_is_named(check, condition):
    result = result_of(shared_url(), check, **options(faults.STREAMS_ARE_SCRAMBLED, "serving"))
    assert (result.verdict, f"The fault shows {condition}" in result.hint) == ("diverged", True)


def soak_of(is_corrupt):
    """``is_corrupt`` takes the number of a request for a completion."""
    numbers = itertools.count(1)

    def tamper(exchange):
        if exchange.body and is_corrupt(next(numbers)):
            return exchange.forward(model=faults.WEIGHTS_ARE_SPOILED)
        return None

    with proxy(shared_url(), tamper) as url:
        return result_of(url, SOAK, **options(faults.READER, "soak", minutes=10))


def test_a_soak_tells_when_the_drift_began():
    result = soak_of(lambda number: number > 200)
    began = int(re.search(r"began to drift after (\d+) requests", result.reason)[1])
    assert ("began-later" in result.tags, 190 <= began <= 215) == (True, True)
    assert re.search(r"and \d+\.\d minutes", result.hint)


def test_a_soak_tells_how_often_a_fault_hits():
    result = soak_of(lambda number: number % 13 == 0)
    assert ("began-later" in result.tags, "about one in" in result.reason) == (False, True)


def test_a_soak_of_a_server_that_is_broken_from_the_start_is_no_pass():
    assert soak_of(lambda number: True).kind == "language"
