"""The most that a run's checks send to servers, known before the first of them. People pay for requests and tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from inferdiff.checks import schedules
from inferdiff.checks.chat import conversations, requests
from inferdiff.checks.sampling import draws, unnamed
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.traffic import Traffic
from inferdiff.inputs import chats, encoding
from inferdiff.inputs.draws import LONG
from inferdiff.inputs.effort import Effort
from inferdiff.inputs.prompts import PACKAGED, PromptEntry, read_prompts
from inferdiff.models.text import Text

_UNKNOWN = 400
"""Tokens of a packaged prompt, where there is no tokenizer to count them."""


def limits(
    options: Options, effort: Effort, text: Text, own: Sequence[PromptEntry] | None, context: int | None
) -> dict[str, Traffic]:
    """By the name of a check, without its variant. Each entry is a number of requests, and the size of the largest."""

    def size(prompt: PromptEntry) -> int:
        with contextlib.suppress(UsageError):
            return len(encoding.encode(text, prompt, 1 << 20, None)) if text.can_encode else _size_unread(prompt)
        return _size_unread(prompt)

    new, short, cases = effort.new_tokens, effort.prompt_length + 12, 1 + effort.draws
    natural = [*map(size, own or read_prompts(PACKAGED))]
    chat = max(size(PromptEntry.of(each, "")) for each in (*chats.CONVERSATIONS, [chats.FOR_JSON])) + 8
    tools = size(PromptEntry.of(chats.WITH_TOOLS[1], "", chats.TOOLS))
    longest = requests.longest_context(options.profile)
    crowd = effort.rows + 1 + effort.draws * effort.batch
    sizes = {
        "prompts_match_the_reference": (effort.draws, short + new),
        "pooled_scores_have_no_bias": (2 * effort.pooled[1], effort.pooled_length + 1),
        "long_context_matches_the_reference": (1, min(effort.long_context + 2 * new, context or 1 << 20)),
        "long_output_matches_the_reference": (effort.searches, short + effort.long_output),
        "reused_prefix_equals_fresh": (2 * cases, short + new),
        "continued_conversation_equals_fresh": (2 * cases, short + 2 * new),
        "long_prompt_matches_the_reference": (cases, LONG + 2 * new),
        "load_equals_alone": (5 * crowd, short + LONG // 4 + 8 * new),
        "streamed_equals_whole": (2 * (min(8, len(natural)) + effort.draws), LONG + 2 * new),
        "cached_prefix_equals_cold": (7 * cases, LONG * 3 // 2 + short + new),
        "drawn_schedule_equals_alone": ((cases + 1) * schedules.MOST_REQUESTS, schedules.LARGEST),
        "prompt_logprobs_are_right": (cases, short),
        "decoding_equals_prefill": (80, 200),
        "scores_match_the_baseline": (176, 130),
        "reply_is_right_at_each_stage": (len(chats.CONVERSATIONS), chat + conversations.NEW_TOKENS),
        "tools_and_results_reach_the_model": (2 * len(chats.WITH_TOOLS), tools + 8),
        "tool_call_is_parsed": (2, tools + conversations.FOR_A_CALL),
        "json_mode_gives_json": (2, chat + 40),
        "stop_strings_end_the_reply": (8, chat + 24),
        "end_tokens_end_the_reply": (8, chat + 3),
        "streamed_reply_equals_whole": (7, tools + conversations.FOR_A_CALL),
        "prompt_is_never_truncated": (2, min(context or longest, longest) * 11 // 20 + 2 * chat + 100),
        "logprobs_equal_the_completions": (2, chat + 16),
        "tokens_follow_the_setting": (draws.MOST_ROUNDS + draws.PROBES + 1, chat + draws.LENGTH),
        "seed_decides_the_reply": (7 + draws.PROBES, chat + draws.LENGTH),
        "choices_are_independent": (2 + draws.PROBES, chat + draws.LENGTH),
        "temperature_zero_is_greedy": (unnamed.GREEDY_ROUNDS, chat + unnamed.GREEDY_LENGTH),
        "defaults_are_the_models": (draws.ROUNDS + draws.PROBES, chat + draws.LENGTH),
        "adapter_equals_merged_weights": (cases, short + new),
        "adapter_stays_in_its_rows": (4 * cases * max(3, effort.batch), short + 8 * new),
    }
    found = {name: Traffic(count, count * largest) for name, (count, largest) in sizes.items()}
    found["prompts_match_the_reference"] += Traffic(len(natural), sum(natural) + new * len(natural))
    if own:
        each_once = sum(natural) + len(own) * (chat + conversations.FOR_A_CALL)
        found["reply_is_right_at_each_stage"] += Traffic(2 * len(own), 2 * each_once)
        found["streamed_reply_equals_whole"] += Traffic(7 * len(own), 7 * each_once)
    return found


def _size_unread(prompt: PromptEntry) -> int:
    return max(_UNKNOWN, len(str(prompt.content).encode()))
