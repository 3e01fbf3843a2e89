"""Faults of sampling, stops, templates, parsers and adapters. Each names the check that must find it, and its kind.

``IN_PROCESS`` has those of transformers and peft, and ``BEFORE_A_SERVER`` those of a proxy before a real server.
"""

import json
import random
import re
from unittest import mock

import torch
import transformers

from faults.planting import instead_of, replacing

IN_PROCESS, BEFORE_A_SERVER = {}, {}


def entered(catalogue, check, kind, says=""):
    def enter(fault):
        catalogue[fault.__name__] = fault, check, kind, says
        return fault

    return enter


def in_process(*facts):
    return entered(IN_PROCESS, *facts)


def in_a_proxy(*facts):
    return entered(BEFORE_A_SERVER, *facts)


@in_process("setting[top_p]", "sampler", "with the temperature applied last")
@instead_of(transformers.GenerationMixin, "_get_logits_processor")
def top_p_comes_before_the_temperature(real, model, *arguments, **keywords):
    processors = real(model, *arguments, **keywords)
    processors.sort(key=lambda each: isinstance(each, transformers.TemperatureLogitsWarper))
    return processors


@in_process("setting[temperature]", "distribution")
@instead_of(transformers.TemperatureLogitsWarper, "__call__")
def temperature_multiplies(real, warper, ids, scores):
    return scores * warper.temperature


@in_process("setting[top_k]", "distribution")
@instead_of(transformers.TopKLogitsWarper, "__init__")
def top_k_keeps_one_too_few(real, warper, top_k, **more):
    real(warper, top_k - 1, **more)


@in_process("setting[min_p]", "sampler")
@instead_of(transformers.MinPLogitsWarper, "__call__")
def min_p_is_not_relative_to_the_best(real, warper, ids, scores):
    return scores.masked_fill(scores.softmax(-1) < warper.min_p * 0.01, -torch.inf)


@in_process("drafts_keep", "sampler")
def drafts_are_always_accepted(engine):
    def accept(real, candidates, their_logits, length, own_logits, *more, **keywords):
        return real(
            candidates, their_logits, length, torch.cat([their_logits, own_logits[:, -1:]], 1), *more, **keywords
        )

    replacing(transformers.generation.utils, "_speculative_sampling", accept)(engine)


@in_process("options_are_applied[alone]", "processor")
@instead_of(transformers.LogitsProcessorList, "__call__")
def processors_run_twice(real, processors, ids, scores, **more):
    return real(processors, ids, real(processors, ids, scores, **more), **more)


@in_process("options_are_applied[beams]", "processor", "repetition_penalty")
@instead_of(transformers.RepetitionPenaltyLogitsProcessor, "__call__")
def penalty_reads_the_first_beam(real, processor, ids, scores):
    return real(processor, ids[:1].expand_as(ids), scores)


@in_process("options_are_applied[padded]", "processor", "min_new_tokens")
@instead_of(transformers.MinNewTokensLengthLogitsProcessor, "__init__")
def minimum_length_is_one_too_long(real, processor, skipped, least, *more, **keywords):
    real(processor, skipped, least + 1, *more, **keywords)


@in_process("end_the_output[alone]", "stop")
@instead_of(transformers.StopStringCriteria, "__call__")
def stop_strings_are_seen_one_step_late(real, criteria, ids, scores, **more):
    return real(criteria, ids[:, :-1], scores, **more)


@in_process("embeddings_equal_ids", "scores")
def embeddings_lose_their_last_position(engine):
    def hook(model, arguments, call):
        if call.get("inputs_embeds") is not None and call.get("use_cache"):
            call["inputs_embeds"] = torch.cat([call["inputs_embeds"][:, :-1], 0 * call["inputs_embeds"][:, -1:]], 1)

    engine.model.register_forward_pre_hook(hook, with_kwargs=True)


def around(engine, method, owner, name, wrap):
    """Patches a library while one method of the engine runs."""
    call, real = getattr(engine, method), getattr(owner, name)

    def faulty(*arguments):
        with mock.patch.object(owner, name, lambda *given, **more: wrap(real, *given, **more)):
            return call(*arguments)

    setattr(engine, method, faulty)


@in_process("packed_rows", "scores")
def packed_rows_see_each_other(engine):
    around(engine, "in_form", transformers.masking_utils, "find_packed_sequence_indices", lambda real, positions: None)


@in_process("continuous_batch", "scores")
def chunks_of_a_paged_prompt_restart_their_positions(engine):
    rope = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    around(engine, "in_form", rope, "forward", lambda real, own, x, position_ids: real(own, x, position_ids % 32))


@in_process("adapter_equals_merged", "scores")
def adapter_scale_is_not_applied(engine):
    from peft.tuners.lora import Linear

    def unscaled(real, layer, *given, **more):
        layer.scaling["default"] = 1.0
        return real(layer, *given, **more)

    around(engine, "with_lora", Linear, "forward", unscaled)


@in_process("stays_in_its_rows", "scores", "model with the adapter")
def adapter_goes_to_the_wrong_row(engine):
    from peft.tuners.lora import Linear

    def shifted(real, layer, x, *given, adapter_names, **more):
        return real(layer, x, *given, adapter_names=[*adapter_names[1:], adapter_names[0]], **more)

    around(engine, "with_lora", Linear, "_mixed_batch_forward", shifted)


def changing(name, change):
    return lambda exchange: exchange.forward(**{name: change(exchange.body[name])}) if name in exchange.body else None


def editing(pattern, replacement, **only):
    def tamper(exchange):
        if "/chat/" in exchange.path and all(bool(exchange.body.get(name)) == only[name] for name in only):
            return exchange.forward(lambda text: re.sub(pattern, replacement, text))
        return None

    return tamper


def add(name, tamper, *facts):
    BEFORE_A_SERVER[name] = (tamper, *facts, "")[:4]


STAGES = "reply_is_right"
add("temperature_is_ignored", changing("temperature", lambda _: 1.0), "[temperature]", "distribution", "without temp")
add("top_k_keeps_one_too_many", changing("top_k", lambda k: k and k + 1), "[top_k]", "sampler", "at rank 4 where 3")
add("bias_is_dropped", changing("logit_bias", lambda bias: bias if len(bias) < 2 else {}), "[logit_bias]", "sampler")
add("seed_is_ignored", changing("seed", lambda _: random.getrandbits(30)), "seed_decides", "seed", "four replies")
add("seed_is_always_one", changing("seed", lambda _: 1), "seed_decides", "seed", "Three seeds")
add("n_is_ignored", changing("n", lambda _: 1), "choices_are", "choices")
add("only_the_first_stop_counts", changing("stop", lambda stops: stops[:1]), "strings_end_the_reply[whole]", "stop")
add("format_is_ignored", changing("response_format", lambda _: {"type": "text"}), "[json_schema]", "sampler")
add("long_prompts_are_cut", changing("messages", lambda each: each[-1:]), "truncated[conversation]", "truncation")
add(
    "system_messages_are_dropped",
    changing("messages", lambda messages: [each for each in messages if each["role"] != "system"]),
    STAGES,
    "template",
)
add("length_is_reported_as_stop", editing('reason":"length"', 'reason":"stop"'), STAGES, "stop")
add("usage_counts_one_more", editing(r'"total_tokens":(\d+)', r'"total_tokens":1\1'), STAGES, "usage")
add("content_loses_its_end", editing(r'"content":"Bye\."', '"content":"Bye"'), STAGES, "reply-text")
add(
    "answer_is_taken_for_reasoning",
    editing('"content":"Bye."', '"reasoning_content":"Bye.","content":""'),
    STAGES,
    "parsed-reply",
    "without any marker",
)
add("stream_loses_a_character", editing("港", "", stream=True), "equals_whole[text]", "reply-text")
add(
    "argument_is_cut_inside_a_character",
    editing("🚢", r"\\\\ud83d", stream=False),
    "is_parsed[auto]",
    "parsed-reply",
)
add(
    "streamed_argument_is_cut_inside_a_character",
    editing("🚢", r"\\\\ud83d", stream=True),
    "equals_whole[tools]",
    "parsed-reply",
)
add(
    "streamed_argument_loses_its_spaces",
    editing(r'("arguments":"[^"]*) ', r"\1", stream=True),
    "equals_whole[tools]",
    "parsed-reply",
)
add("call_ends_with_stop", editing('reason":"tool_calls"', 'reason":"stop"'), "is_parsed[auto]", "stop")
add(
    "chat_logprobs_are_in_base_two",
    editing(r'"logprob":(-[\d.e-]+)', lambda found: f'"logprob":{float(found[1]) * 1.44}'),
    "logprobs_equal",
    "logprobs",
)


@in_a_proxy("[frequency_penalty]", "sampler")
def frequency_is_taken_for_presence(exchange):
    penalty = exchange.body.get("frequency_penalty")
    return exchange.forward(frequency_penalty=0, presence_penalty=penalty / 3) if penalty else None


@in_a_proxy(STAGES, "prompt-ids", "adds a token")
def bos_is_added_to_the_template(exchange):
    if exchange.path != "/tokenize":
        return None
    return exchange.forward(lambda text: json.dumps({"tokens": [1, *json.loads(text)["tokens"]]}))


@in_a_proxy(STAGES, "prompt")
def system_messages_are_dropped_by_a_server_that_shows_no_prompt(exchange):
    if exchange.path == "/apply-template":
        return 404, "", {}
    return changing("messages", lambda messages: [turn for turn in messages if turn["role"] != "system"])(exchange)
