"""An engine's tokenizer gives what the model's own ``tokenizer.json`` gives. So does ``AutoTokenizer``."""

from __future__ import annotations

import itertools

import pytest

from inferdiff.checks.judge import Judge
from inferdiff.checks.tokenization import decoding, files, ids, special_tokens, templates
from inferdiff.checks.tokenization.samples import PACKAGED
from inferdiff.checks.tokenization.tokenizers import Tokenizers
from inferdiff.core.prompt import ChatPrompt
from inferdiff.inputs import chats
from inferdiff.plugin.declarations import also_reads, costs, needs, weightless
from inferdiff.runner.cases import cases, run_cases

pytestmark = weightless()

SECOND_OPINION = 100
"""How many of the user's texts AutoTokenizer reads, where it is not the engine under test."""
QUESTION = {"role": "user", "content": "Which ferry leaves first?"}
CONVERSATIONS = (
    [QUESTION],
    [{"role": "system", "content": "Answer briefly."}, QUESTION],
    [
        QUESTION,
        {"role": "assistant", "content": " The one at seven.\n"},
        {"role": "user", "content": "Und danach? {{ 1 }}"},
    ],
)


@pytest.fixture
def tokenizers(judge: Judge) -> Tokenizers:
    return Tokenizers(judge.subject, judge.evidence)


@needs("folder_tokenizer")
@cases()
def test_folder_has_a_tokenizer(tokenizers: Tokenizers, judge: Judge) -> None:
    """Exact: a candidate's folder holds a tokenizer, as its original's does."""
    files.hold_a_tokenizer(judge.subject.sources.given.path, tokenizers, judge.evidence)


@needs("tokenizer")
@pytest.mark.parametrize("texts", PACKAGED)
@costs(2, rank=10)
def test_ids_match(tokenizers: Tokenizers, judge: Judge, texts: str) -> None:
    """Exact: these texts get the ids that the original's tokenizer.json gives them."""
    samples = tokenizers.packaged_samples([texts])
    prompts_from = texts if texts == "code" else None
    run_cases(judge, ids.of_the_candidate(tokenizers, judge.evidence, samples, prompts_from=prompts_from))


@needs("tokenizer")
@needs("own_texts")
@also_reads("prompts", "text")
def test_ids_match_on_your_text(tokenizers: Tokenizers, judge: Judge) -> None:
    """Exact: your prompts and files get the ids that the original's tokenizer.json gives them."""
    run_cases(judge, ids.of_the_candidate(tokenizers, judge.evidence, tokenizers.users_samples()))


@needs("tokenizer")
def test_decoded_text_matches(tokenizers: Tokenizers, judge: Judge) -> None:
    """Exact: the original's ids decode to the original's text, for the corpus and for every vocabulary entry."""
    run_cases(judge, decoding.of_the_candidate(tokenizers, judge.evidence, "decode", tokenizers.packaged_samples()))


@needs("tokenizer")
@needs("hidden_tokens")
@cases()
def test_hidden_tokens_match(tokenizers: Tokenizers, judge: Judge) -> None:
    """Exact: generated text shows the added tokens that the original's shows, such as those around a tool call."""
    special_tokens.same_hidden_tokens(tokenizers, judge.evidence)


@needs("tokenizer")
@needs("streamed_text")
def test_streamed_text_matches(tokenizers: Tokenizers, judge: Judge) -> None:
    """Exact: decoding token by token gives the whole text, also where a character is split over several tokens."""
    samples = tokenizers.packaged_samples(["code", "text", "drawn"])
    run_cases(judge, decoding.of_the_candidate(tokenizers, judge.evidence, "stream", samples))


@needs("tokenizer")
@cases()
def test_bos_and_eos_match(tokenizers: Tokenizers, judge: Judge) -> None:
    """Exact: the engine puts the same tokens before and after a prompt."""
    special_tokens.same_frame(tokenizers, judge.evidence)


@needs("tokenizer")
@needs("chat_template")
def test_chat_template_matches(tokenizers: Tokenizers, judge: Judge) -> None:
    """Exact: the file's chat template makes the prompt that the original's makes."""
    plain = [ChatPrompt(messages) for messages in CONVERSATIONS]
    with_tools = [ChatPrompt(messages, chats.TOOLS) for messages in chats.WITH_TOOLS]
    own = [entry.prompt for entry in judge.subject.prompts or () if isinstance(entry.prompt, ChatPrompt)]
    run_cases(judge, templates.Conversations(tokenizers, judge.evidence, [*plain, *with_tools, *own]))


@needs("auto_tokenizer")
@costs(5, rank=15)
@also_reads("prompts", "text")
def test_auto_tokenizer_matches_its_file(tokenizers: Tokenizers, judge: Judge) -> None:
    """Exact: transformers' AutoTokenizer gives the ids of the model's own tokenizer.json."""
    limit = None if tokenizers.auto_is_the_engine else SECOND_OPINION
    samples = itertools.chain(tokenizers.packaged_samples(), itertools.islice(tokenizers.users_samples(), limit))
    run_cases(judge, ids.of_auto_tokenizer(tokenizers, judge.evidence, samples))


@needs("auto_tokenizer")
def test_auto_tokenizer_decodes_as_its_file(tokenizers: Tokenizers, judge: Judge) -> None:
    """Exact: transformers' AutoTokenizer decodes ids to the text that the model's own tokenizer.json gives."""
    run_cases(judge, decoding.of_auto_tokenizer(tokenizers, judge.evidence, tokenizers.packaged_samples()))
