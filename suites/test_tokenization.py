"""An engine's tokenizer gives what the model's own ``tokenizer.json`` gives. So does ``AutoTokenizer``."""

from __future__ import annotations

import itertools

import pytest

from inferdiff.checks.subject import Judge
from inferdiff.checks.tokenization.comparison import TokenJudge
from inferdiff.checks.tokenization.samples import PACKAGED
from inferdiff.engines.mixins import RunsOriginals
from inferdiff.inputs import chats
from inferdiff.inputs.prompts import PromptEntry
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
def tokens(judge: Judge) -> TokenJudge:
    return TokenJudge(judge.subject, judge.evidence)


@needs("folder_tokenizer")
@cases()
def test_folder_has_a_tokenizer(tokens: TokenJudge, judge: Judge) -> None:
    """Exact: a candidate's folder holds a tokenizer, as its original's does."""
    tokens.is_included()


@needs("tokenizer")
@pytest.mark.parametrize("texts", PACKAGED)
@costs(2, rank=10)
def test_ids_match(tokens: TokenJudge, judge: Judge, texts: str) -> None:
    """Exact: these texts get the ids that the original's tokenizer.json gives them."""
    run_cases(judge, tokens.same_ids(tokens.samples(texts), prompts_from=texts if texts == "code" else None))


@needs("tokenizer")
@needs("own_texts")
@also_reads("prompts", "text")
def test_ids_match_on_your_text(tokens: TokenJudge, judge: Judge) -> None:
    """Exact: your prompts and files get the ids that the original's tokenizer.json gives them."""
    run_cases(judge, tokens.same_ids(tokens.samples("yours")))


@needs("tokenizer")
def test_decoded_text_matches(tokens: TokenJudge, judge: Judge) -> None:
    """Exact: the original's ids decode to the original's text, for the corpus and for every vocabulary entry."""
    run_cases(judge, tokens.same_text("decode", tokens.samples(*PACKAGED)))


@needs("tokenizer")
@needs("hidden_tokens")
@cases()
def test_hidden_tokens_match(tokens: TokenJudge, judge: Judge) -> None:
    """Exact: generated text shows the added tokens that the original's shows, such as those around a tool call."""
    tokens.same_hidden_tokens()


@needs("tokenizer")
@needs("streamed_text")
def test_streamed_text_matches(tokens: TokenJudge, judge: Judge) -> None:
    """Exact: decoding token by token gives the whole text, also where a character is split over several tokens."""
    run_cases(judge, tokens.same_text("stream", tokens.samples("code", "text", "drawn")))


@needs("tokenizer")
@cases()
def test_bos_and_eos_match(tokens: TokenJudge, judge: Judge) -> None:
    """Exact: the engine puts the same tokens before and after a prompt."""
    tokens.same_frame()


@needs("tokenizer")
@needs("chat_template")
def test_chat_template_matches(tokens: TokenJudge, judge: Judge) -> None:
    """Exact: the file's chat template makes the prompt that the original's makes."""
    plain = [PromptEntry.of(messages, "a packaged conversation") for messages in CONVERSATIONS]
    with_tools = [PromptEntry.of(messages, "a packaged conversation", chats.TOOLS) for messages in chats.WITH_TOOLS]
    own = [prompt for prompt in judge.subject.prompts or () if not isinstance(prompt.content, str)]
    run_cases(judge, tokens.same_chats([*plain, *with_tools, *own]))


@needs("auto_tokenizer")
@costs(5, rank=15)
@also_reads("prompts", "text")
def test_auto_tokenizer_matches_its_file(tokens: TokenJudge, judge: Judge) -> None:
    """Exact: transformers' AutoTokenizer gives the ids of the model's own tokenizer.json."""
    limit = None if isinstance(judge.subject.plugin, RunsOriginals) else SECOND_OPINION
    yours = itertools.islice(tokens.samples("yours"), limit)
    run_cases(judge, tokens.auto_tokenizer_agrees(itertools.chain(tokens.samples(*PACKAGED), yours)))


@needs("auto_tokenizer")
def test_auto_tokenizer_decodes_as_its_file(tokens: TokenJudge, judge: Judge) -> None:
    """Exact: transformers' AutoTokenizer decodes ids to the text that the model's own tokenizer.json gives."""
    run_cases(judge, tokens.auto_tokenizer_decodes(tokens.samples(*PACKAGED)))
