"""A check leaves nothing behind for the next one or for a host project, and loses no finding on its way out."""

import signal
import time
from unittest import mock

import pytest
import torch
import transformers

import faults
from helpers import result_of, session_of
from inferdiff.checks import translation
from inferdiff.diagnose.reproduce import gathering
from inferdiff.models.text import CheckpointText
from records import issue_for

TRANSLATES = "translations_match_the_reference"


@pytest.fixture
def parallel(tmp_path):
    files = tmp_path / "eng_Latn.dev", tmp_path / "deu_Latn.dev"
    for file in files:
        file.write_text("a ferry\n" * 4 + "the last ferry of the day\n")
    return files


def test_ctrl_c_while_a_scripts_facts_are_gathered_keeps_the_finding():
    with mock.patch.object(gathering, "_facts", side_effect=KeyboardInterrupt):
        session = session_of("tiny:llama", "[dynamic]", "[static]", plant=faults.wrong_norm_epsilon, diagnose=0)
    assert [result.verdict for result in session.summary.results] == ["diverged", "not-run"]
    assert session.summary.exit_code == 1


@pytest.mark.parametrize(
    ("later", "accepted", "left"), [("nan", "off by 0.", "finite"), ("crash", "Planted", "off by")]
)
def test_an_accepted_translation_hides_no_other(later, accepted, left, parallel, tmp_path):
    @faults.planting.after("model.norm")
    def plant(module, arguments, output):
        if len(output) > 1:  # the first batch
            return output * 1.05
        if later == "crash":
            raise KeyError("Planted")
        return output * torch.nan

    (issues := tmp_path / "known.toml").write_text(issue_for(TRANSLATES, reason=accepted))
    options = {"parallel": parallel, "known_issues": [issues], "accept": ["ours"], "diagnose": 0}
    result = result_of("tiny:llama", TRANSLATES, plant=plant, **options)
    assert (result.is_finding, result.accepted, left in result.reason) == (True, False, True)


def test_translation_gives_the_tokenizer_its_language_back(parallel, tiny_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := tiny_folder(vocab_size=130))
    tokenizer.add_tokens(["eng_Latn", "deu_Latn"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    encode, figures, seen = CheckpointText.encode, translation._figures, []

    def encoding(text, *arguments, **keywords):
        seen.append(getattr(text.tokenizer, "src_lang", None))
        return encode(text, *arguments, **keywords)

    def at_the_end(judge, *arguments):
        judge.subject.text.encode("a")
        return figures(judge, *arguments)

    with mock.patch.object(CheckpointText, "encode", encoding), mock.patch.object(translation, "_figures", at_the_end):
        assert result_of(folder, TRANSLATES, parallel=parallel).verdict == "pass"
    assert seen[-2:] == ["eng_Latn", None]


def test_a_run_leaves_the_logging_of_transformers_and_the_errors_of_torch_as_they_were():
    logs = transformers.logging
    with torch._dynamo.config.patch(suppress_errors=False):
        logs.set_verbosity_warning()
        logs.enable_progress_bar()
        assert result_of("tiny:llama", "output_satisfies_constraint[choice]").verdict == "pass"
        assert (logs.get_verbosity(), logs.is_progress_bar_enabled()) == (logs.WARNING, True)
        assert not torch._dynamo.config.suppress_errors


def test_the_words_of_an_old_releases_refusal_are_a_crash_in_a_current_one():
    @faults.in_inputs
    def plant(call):
        raise ValueError("The following `model_kwargs` are not used by the model: ['attention_mask']")

    assert result_of("tiny:llama", "[dynamic]", plant=plant, diagnose=0).verdict == "crashed"


def test_a_model_that_takes_no_cache_is_not_handed_one():
    result = result_of("tiny:openai-gpt", "continued_conversation")
    assert (result.verdict, result.reason) == ("not-run", "the model takes no cache to continue from")


def test_ctrl_c_within_a_finalizer_still_stops_the_run():
    class Finalized:
        def __del__(self):
            raise KeyboardInterrupt

    def plant(engine):
        Finalized()
        time.sleep(0.5)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        session = session_of("tiny:llama", "[dynamic]", "[static]", plant=plant)
    finally:
        signal.signal(signal.SIGINT, before)
    assert session.summary is None or "pass" not in [result.verdict for result in session.summary.results]
