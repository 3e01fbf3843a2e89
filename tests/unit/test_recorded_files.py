"""Files of scores, as the engines and trainers name their fields."""

import json

import pytest

from inferdiff.core.errors import UsageError
from inferdiff.core.trace import Precision
from inferdiff.engines.recorded.reading import entries, record_of

OURS = {"prompt_token_ids": [1, 2], "token_ids": [7, 9], "logprobs": [-0.5, -1.5]}


def read(tmp_path, text, encoding="utf-8"):
    (file := tmp_path / "scores.jsonl").write_text(text if isinstance(text, str) else json.dumps(text), encoding)
    return [record_of(*each, Precision.plain("bfloat16")) for each in entries(file)]


@pytest.mark.parametrize(
    "entry",
    [
        OURS,
        {
            "prompt_token_ids": [1, 2],
            "outputs": [{"token_ids": [7, 9], "logprobs": [{"7": {"logprob": -0.5}}, {"9": -1.5}]}],
        },
        {"choices": [OURS | {"logprobs": {"token_logprobs": [-0.5, -1.5]}}]},
        {
            "prompt_token_ids": [1, 2],
            "choices": [{"token_ids": [7, 9], "logprobs": {"content": [{"logprob": -0.5}, {"logprob": -1.5}]}}],
        },
        {"input_ids": [1, 2], "meta_info": {"output_token_logprobs": [[-0.5, 7, None], [-1.5, 9, None]]}},
        {
            "prompt_ids": [0, 1, 2],
            "prompt_mask": [0, 1, 1],
            "completion_ids": [7, 9, 0],
            "completion_mask": [1, 1, 0],
            "sampling_per_token_logps": [-0.5, -1.5, 0],
        },
        {"prompt_ids": [1, 2], "response_ids": [7, 9], "response_mask": [1, 1], "response_logprobs": [-0.5, -1.5]},
        {
            "input_ids": [0, 1, 2, 7, 9, 0],
            "responses": [7, 9, 0],
            "attention_mask": [0, 1, 1, 1, 1, 0],
            "rollout_log_probs": [-0.5, -1.5, -1],
        },
    ],
    ids=["ours", "vLLM", "completions", "chat", "SGLang", "TRL", "verl", "verl padded"],
)
def test_each_form_gives_the_same_record(entry, tmp_path):
    [record] = read(tmp_path, f"{json.dumps(entry)}\r\n\r\n", "utf-8-sig")
    assert (record.prompt, record.tokens, record.logprobs.tolist()) == ((1, 2), (7, 9), [-0.5, -1.5])


def test_a_tools_output_is_context_and_has_no_score(tmp_path):
    entry = {"prompt_ids": [1], "response_ids": [7, 8, 9], "response_mask": [1, 0, 1], "response_logprobs": [-1, 0, -2]}
    [record] = read(tmp_path, entry)
    assert (record.tokens, record.kept.tolist()) == ((7, 8, 9), [0, 2])


def test_rivals_are_ranked(tmp_path):
    [record] = read(tmp_path, OURS | {"logprobs": [{"7": -0.5, "3": -2}, {"9": -1.5, "4": -0.4, "5": -3}]})
    assert record.top[0].tolist() == [[7, 3], [4, 9]]


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"prompt": "Hi"}, "line 1 has none of prompt_token_ids, .* Its fields are prompt."),
        (OURS | {"logprobs": [-1]}, "logprobs has 1 entries, and token_ids has 2"),
        (OURS | {"token_ids": [[7, 9]]}, "token_ids is no flat list"),
        (OURS | {"logprobs": ["-1", "-2"]}, "does not hold a log-probability"),
        (OURS | {"logprobs": [{"3": -1}, {"9": -1}]}, "does not hold a log-probability"),
        (OURS | {"prompt_token_ids": []}, "empty prompt"),
        (OURS | {"format": 2}, "Upgrade"),
        ("[" * 1000 + "]" * 1000, "nested more than"),
        ("{", "line 1 is not JSON"),
    ],
)
def test_what_is_wrong_is_named(entry, said, tmp_path):
    with pytest.raises(UsageError, match=said):
        read(tmp_path, entry)
