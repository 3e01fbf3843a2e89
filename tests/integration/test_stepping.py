"""Scores along given tokens, from real servers that score no prompt in one request."""

import numpy as np
import pytest

from inferdiff.core.errors import NoOutput
from inferdiff.core.listed_scores import scores_of
from inferdiff.core.trace import Greedy, Precision
from inferdiff.engines.server.describing import describe
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.pieces import PIECES
from inferdiff.engines.server.text import text_of_server
from inferdiff.engines.server.text_engine import PieceEngine
from serving import chat_file, chat_server, ollama_server, proxy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return chat_file(tmp_path_factory.mktemp("stepping"))


@pytest.fixture(scope="module")
def url(file):
    with chat_server(file) as server:
        yield server.url


def connect(url, engine_class=ServerEngine):
    served = describe(url, 60)
    return engine_class(served, 60, Precision.plain("float32"), None, None), text_of_server(served, 60)


def test_llama_server_gives_the_score_of_each_given_token_from_its_cache(url):
    evaluated = []

    def count(exchange):
        status, text, headers = exchange.forward()
        if "id_slot" in exchange.body:
            evaluated.append(int(text.partition('"prompt_n":')[2].partition(",")[0]))
        return status, text, headers

    with proxy(url, count) as counting:
        engine, text = connect(counting)
        tokens = text.encode_text("The quick brown fox jumps over the lazy dog")
        reply = engine.prefill(tokens, 8, None)
        [cold] = engine.generate([tokens], Greedy(1))
    assert evaluated == [len(tokens) - 7] + 7 * [1]
    assert (reply.tokens[:-1], reply.bounded, reply.unread) == (tuple(tokens[-7:]), (), ())
    assert (reply.logprobs < reply.top[1][:, -1]).any(), "some are below all that are listed"
    assert np.allclose(reply.top[1][-1], cold.top[1][0], atol=0.05)


def test_a_part_of_a_character_gets_a_bound_and_costs_no_other_position(url):
    engine, text = connect(url)
    tokens = text.encode_text("The harbour \u0416\u2603 is full")
    reply = engine.prefill(tokens, len(tokens) - 1, None)
    assert all(scores_of(reply))
    assert 0 < len(reply.bounded) < len(reply.tokens) // 2


def test_ollama_takes_the_same_calls_on_pieces_of_text(file):
    with ollama_server(file) as url:
        engine, text = connect(url, PieceEngine)
        prompt = text.encode_text("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
        [decoded] = engine.generate([prompt], Greedy(4))
        assert decoded.text.startswith(text.decode(decoded.tokens))
        stepped = engine.prefill([*prompt, *decoded.tokens], len(decoded.tokens) + 1, None)
        assert stepped.logprobs[0] == pytest.approx(decoded.logprobs[0], abs=0.05)

        PIECES.note_output(prompt, decoded.counted_prompt + 1, decoded.tokens[:1])  # as if it had split otherwise
        with pytest.raises(NoOutput, match="splits its own output otherwise"):
            engine.generate([[*prompt, decoded.tokens[0]]], Greedy(1))
        assert engine.prefill([*prompt, *decoded.tokens[:1]], 2, None).unread == (1,)
