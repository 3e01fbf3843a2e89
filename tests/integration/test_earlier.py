"""The inputs of earlier findings: kept in the output folder, and run first under any seed."""

import json

import pytest
from hypothesis.database import DirectoryBasedExampleDatabase

from helpers import result_of, session_of
from inferdiff.runner import earlier
from inferdiff.runner.earlier import earlier_inputs, key_of, remember
from records import a_result
from reporting import finding, write

KEY = key_of(vars(a_result()))


def test_an_input_outlives_the_run_that_found_it(tmp_path):
    remember(tmp_path, a_result(input={"prompt": [1]}))
    assert not list(tmp_path.iterdir())
    remember(tmp_path, finding())
    write(tmp_path, a_result(verdict="not-run"))
    assert earlier_inputs(tmp_path) == {KEY: [{"prompt": [5]}]}


def test_a_folder_with_results_alone_gives_their_inputs(tmp_path):
    write(tmp_path, finding())
    assert earlier_inputs(tmp_path) == {KEY: [{"prompt": [5]}]}


def test_the_inputs_that_failed_last_are_kept(tmp_path, monkeypatch):
    for token in [*range(20), 15, 15]:
        remember(tmp_path, finding(input={"prompt": (token,)}))
    assert [each["prompt"] for each in earlier_inputs(tmp_path)[KEY]] == [[n] for n in (15, 19, 18, 17, 16, 14, 13, 12)]
    monkeypatch.setattr(earlier, "_CHECKS", 10)
    for number in range(30):
        remember(tmp_path, finding(check=f"{number:02}"))
    assert sorted(key[1] for key in earlier_inputs(tmp_path)) == [str(number) for number in range(20, 30)][1:]
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) <= 3 * 10 + 1


def test_damaged_and_later_examples_are_passed_over(tmp_path):
    remember(tmp_path, finding())
    database, key = DirectoryBasedExampleDatabase(tmp_path / "examples"), json.dumps(KEY).encode()
    later = json.dumps({"format": 2, "failed": 1, "input": {"prompt": [6]}}).encode()
    for value in (b"\xff", b"[]", b'{"format": 1}', later):
        database.save(key, value)
        database.save(b"checks", value[:1])
    remember(tmp_path, finding())
    assert earlier_inputs(tmp_path) == {KEY: [{"prompt": [5]}]}
    assert later in database.fetch(key)


@pytest.mark.slow
def test_a_text_is_replayed_under_another_seed(tmp_path, python_with, llama_python):
    code = """
import llama_cpp
tokenize = llama_cpp.llama_tokenize
llama_cpp.llama_tokenize = lambda vocabulary, text, *rest: tokenize(vocabulary, text.replace(b"7", b"8"), *rest)
"""
    common = {"engines": ["llamacpp"], "out": tmp_path, "diagnose": 120}
    found = result_of("tiny:bpe", "ids_match[drawn]", python=python_with(code, llama_python), **common)
    assert found.input == {"texts": ["7"]}
    assert "0 new, 1 fixed" in session_of("tiny:bpe", "ids_match[drawn]", seed=1, **common).text


@pytest.mark.slow
@pytest.mark.usefixtures("llama_python")
def test_a_result_about_the_original_finds_its_earlier_texts(tmp_path):
    first = result_of("tiny:bpe", "auto_tokenizer_matches", engines=["llamacpp"], out=tmp_path)
    assert first.engine == "transformers"
    first.verdict, first.input = "diverged", {"texts": ["  12"]}
    remember(tmp_path, first)
    again = result_of("tiny:bpe", "auto_tokenizer_matches", engines=["llamacpp"], out=tmp_path)
    assert (again.details["replayed"], again.cases) == ([first.input], first.cases + 1)


def test_an_accepted_finding_hides_no_other(tmp_path, python_with):
    """CTranslate2 has a real, known fault on a batch with a prompt of one token."""
    check, lone = "padded_batch_equals_alone", {"prompts": [[9], [9, 8, 7]], "ends": 0}
    remember(tmp_path, finding(check=check, engine="ctranslate2", input=lone))
    common = {"engines": ["ctranslate2"], "accept": ["packaged"], "out": tmp_path, "diagnose": 0}
    known = result_of("tiny:llama", check, profile="nightly", **common)
    assert (known.accepted, known.input, known.cases > 30) == (True, lone, True)
    code = """
import ctranslate2
real = ctranslate2.Generator.generate_batch
ctranslate2.Generator.generate_batch = lambda self, rows, **more: real(self, rows[::-1], **more)
"""
    assert result_of("tiny:llama", check, python=python_with(code), **common).is_red
