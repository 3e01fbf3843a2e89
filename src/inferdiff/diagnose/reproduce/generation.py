"""From the engine call behind a finding to the variables of its script."""

from __future__ import annotations

from dataclasses import replace
from importlib import resources
from types import SimpleNamespace
from typing import Any

from inferdiff.core.interfaces import forced_pass
from inferdiff.core.requests import Request
from inferdiff.core.results import Result
from inferdiff.core.trace import Beam, Decoding, Greedy
from inferdiff.diagnose.reproduce.facts import Context, NeedsInferdiff
from inferdiff.diagnose.reproduce.literals import keywords
from inferdiff.engines.transformers.kernel_names import BACKENDS, implementation_of
from inferdiff.judge.calibration import FLOOR_SHARE, LIMITS

_NEED_NO_REFERENCE = ("rule", "ranking")
_GGML_TYPES = {"float32": "F32", "float16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
_GGML_BF16 = 30
"""llama-cpp-python has no name for it."""


def context(result: Result, given: Context) -> Context:
    if not result.request:
        raise NeedsInferdiff("it came from no single call of the engine")
    pinned = given["pinned"] or {}
    call, row = (
        Request.from_json(pinned.get("request", result.request)),
        pinned.get("row", result.request.get("row") or 0),
    )
    verdict = given["verdict"] or _verdict(result, given, call)
    found: Context = given | {
        "verdict": verdict,
        "method": call.method,
        "searches": call.method == "search",
        "row": row,
    }
    found["live"] = verdict not in ("crash", "pinned", "floor", *_NEED_NO_REFERENCE)
    found |= _inputs(call, found, result)
    kernel = found["settings"].attention
    on_this_path = verdict == "floor" or (result.device != "cpu" and kernel)
    if result.engine == "transformers" and verdict != "pinned" and not on_this_path:
        found["dtype"] = "float32" if "any dtype" in result.diagnosis.get("needs", "") else result.dtype
    measure = result.request.get("measure") or ("choice" if verdict in ("choice", "tokens") else "logits/worst")
    # The script's floor is the largest of four differences between two rounded passes: about twice the judge's.
    found["limit"] = LIMITS[measure][found["dtype"] != "float32"] / 2
    found["statistic"], found["share"] = "median" if measure.endswith("median") else "max", FLOOR_SHARE
    return found | {"ctranslate2": _ctranslate2, "llamacpp": _llamacpp}.get(result.engine, _transformers)(found)


def _verdict(result: Result, given: Context, call: Request) -> str:
    """Which file of templates/verdicts/ judges the call."""
    kind, measure = result.kind or "", result.request.get("measure") or ""
    if kind in _NEED_NO_REFERENCE:
        return kind
    if given["pinned"]:
        return "pinned"
    if not given["live"] or kind == "drift":
        raise NeedsInferdiff("only inferdiff's own reference shows it on this path")
    if kind == "floor" and (
        result.engine != "transformers" or (result.dtype == "float32" and "finite" not in result.reason)
    ):
        raise NeedsInferdiff("it needs inferdiff's pass in float64")
    if kind == "tokens" and result.engine != "transformers":
        return "choice"
    if kind in ("scores", "routing"):
        has_logits = result.engine == "transformers" and not measure.startswith("token/")
        return "beam-score" if call.method == "search" and not has_logits else "scores"
    if kind in ("beam-score", "choice", "tokens", "search", "floor"):
        return kind
    raise NeedsInferdiff(f"no script is written for a finding of the kind {kind}")


def _inputs(call: Request, found: Context, result: Result) -> Context:
    """The script's constants. ``GIVEN`` is what the decoder starts from, and ``SOURCE`` what an encoder reads."""
    arguments, row, encoded = call.arguments, found["row"], found["encoder_decoder"]
    whole = found["verdict"] == "crash"
    settings: Decoding
    constants: Context
    if call.method == "prefill":
        prompt, targets, settings = forced_pass(
            arguments["tokens"], arguments["scored"], arguments["attention"], encoded
        )
        prompts, constants = [prompt], {"TOKENS": targets}
    else:
        settings = replace(arguments["settings"], new_tokens=found.get("steps") or arguments["settings"].new_tokens)
        prompts = arguments.get("prompts") or [arguments["turns"][0] if "turns" in arguments else arguments["shared"]]
        constants = {"NEW_TOKENS": settings.new_tokens, "END_TOKENS": settings.end_tokens}
    prompt = prompts[row if len(prompts) > 1 else 0]
    start = [found["start"], *settings.prefix] if encoded else [*prompt, *settings.prefix]
    tokens: dict[str, Any] = {"SOURCE": prompt} if encoded else {}
    if found["verdict"] == "floor":
        output = result.details["tokens"]
        tokens, constants = tokens | {"TOKENS": [*start, *output[:-1]], "SCORED": len(output)}, {}
    elif call.method == "converse":
        tokens["TURNS"] = [start, *arguments["turns"][1 : None if whole else row + 1]]
    elif call.method == "reuse":
        tokens |= {"SHARED": prompt, "ENDINGS": arguments["endings"][: None if whole else row + 1]}
    elif len(prompts) > 1:
        tokens["PROMPTS"] = prompts if encoded else [[*each, *settings.prefix] for each in prompts]
        tokens |= {"GIVEN": start} if encoded else {}
    else:
        tokens["GIVEN" if encoded or call.method == "prefill" else "PROMPT"] = start
    if isinstance(settings, Beam):
        constants |= {"WIDTH": settings.width, "PENALTY": settings.length_penalty}
        constants |= {"ALLOWED": settings.allowed} if settings.allowed else {}
    defaults = vars(Greedy(0)) | vars(Beam(0))
    return {
        "settings": SimpleNamespace(**defaults | vars(settings)),
        "constants": tokens | constants,
        "batch": len(prompts) > 1,
        "starts_with_bos": prompt[0] == found.get("bos"),
    }


def _transformers(found: Context) -> Context:
    settings = found["settings"]
    named = ["max_new_tokens=NEW_TOKENS", f"eos_token_id={'END_TOKENS' if settings.end_tokens else None}"]
    values: dict[str, Any] = {"use_cache": True}
    if settings.cache == "float8":
        values |= {"cache_implementation": "quantized", "cache_config": {"backend": "fp8"}}
    elif settings.cache:
        values["cache_implementation"] = settings.cache
    if settings.compiled:
        named.append("compile_config=compile_config")
    elif found["release"] >= [5]:
        values["disable_compile"] = True
    if settings.chunk:
        values["prefill_chunk_size"] = settings.chunk
    if settings.draft and found["release"] < [5, 27]:
        raise NeedsInferdiff("older releases of transformers draft only with inferdiff's bridges")
    if settings.draft == "lookup":
        values["prompt_lookup_num_tokens"] = settings.draft_tokens
    elif settings.draft:
        named.append("assistant_model=assistant")
    if found["searches"]:
        named += ["num_beams=WIDTH", "num_return_sequences=WIDTH", "length_penalty=PENALTY"]
        values |= {"early_stopping": settings.early_stopping} if settings.early_stopping else {}
        if settings.allowed:
            named.append("prefix_allowed_tokens_fn=lambda row, tokens: ALLOWED")
        if settings.width == 1:
            named.append("custom_generate=transformers.GenerationMixin._beam_search")
    values |= {"output_scores" if found["searches"] else "output_logits": True, "return_dict_in_generate": True}
    return {
        "template": "transformers",
        "arguments": named + keywords(values),
        "backend": BACKENDS.get(settings.attention),
        "fitting": _fitting() if settings.attention in BACKENDS and found["device"] != "cpu" else None,
        "implementation": settings.attention and implementation_of(settings.attention),
        "stops": settings.early_stopping,
        # Some models of transformers 4 refuse a mask. Without one, `generate` hides only pad tokens.
        "masks": found["release"] >= [5]
        or found["batch"]
        or found["pad"] in found["constants"].get("PROMPT", [found["pad"]]),
    }


def _fitting() -> str:
    """The functions of the adapter's own module, read as text: importing it would import torch."""
    source = resources.files("inferdiff.engines.transformers").joinpath("fitting.py").read_text(encoding="utf-8")
    return "from typing import Any\n\n\n" + source[source.index("def fitted(") :]


def _ctranslate2(found: Context) -> Context:
    settings, encoded = found["settings"], found["encoder_decoder"]
    if encoded:
        length = "len(GIVEN) - 1 + NEW_TOKENS" if settings.prefix else "NEW_TOKENS"
        named = [f"max_decoding_length={length}", "min_decoding_length=0", "max_input_length=0"]
    elif settings.chunk:
        named = ["max_length=len(PROMPT) - 1 + NEW_TOKENS", "include_prompt_in_result=True"]
    else:
        named = ["max_length=NEW_TOKENS", "include_prompt_in_result=False"]
    named += ["end_token=END_TOKENS", "return_end_token=True"]
    if found["method"] == "reuse":
        named.append("static_prompt=[words[token] for token in SHARED]")
    chosen_only = found["chosen_only"] or (encoded and found["method"] == "prefill")
    named += ["return_scores=True"] * (found["searches"] or chosen_only)
    if found["searches"]:
        named += ["beam_size=WIDTH", "num_hypotheses=WIDTH", "length_penalty=PENALTY"]
        named += ["prefix_bias_beta=0.5"] * (settings.width == 1 and encoded)  # it keeps one beam out of greedy search
    else:
        named += ["beam_size=1", "callback=steps.append" if chosen_only else "return_logits_vocab=True"]
    more = {"flash_attention": True} if settings.attention == "flash" else {}
    return ctranslate2_model(found, **more) | {
        "template": "ctranslate2",
        "arguments": named,
        "chosen_only": chosen_only,
        "stops": True if settings.length_penalty else "top",
    }


def ctranslate2_model(found: Context, **more: Any) -> Context:
    if not found["vocabularies"]:
        raise NeedsInferdiff("the folder's vocabulary is in an old format")
    kind, _, index = found["device"].partition(":")
    compute_type = "int8_float32" if found["dtype"] == "int8" else found["dtype"]
    options = {"device": kind} | ({"device_index": int(index)} if index else {}) | {"compute_type": compute_type}
    # The converter takes its vocabulary from a tokenizer, and any will do.
    pieces = "map(chr, range(0x4E00, 0x4E00 + config.vocab_size - 4))" if found["converts"] else None
    return {"options": options | more, "compute_type": compute_type, "pieces": pieces}


def _llamacpp(found: Context) -> Context:
    settings = found["settings"]
    flash = settings.attention == "flash" or (settings.cache or "").startswith("q")
    length = sum(_count(value) for value in found["constants"].values()) + settings.new_tokens * (found["row"] + 2)
    options: dict[str, Any] = {"n_ctx": (length // 1024 + 1) * 1024, "flash_attn": flash}
    if settings.chunk:
        options |= {"n_batch": settings.chunk, "n_ubatch": settings.micro_chunk or settings.chunk}
    if settings.draft or found["method"] == "prefill":
        options["logits_all"] = True
    named = llamacpp_options(found["device"], settings.cache or ("float16" if flash else "float32"), **options)
    if settings.draft:
        drafts = f"LlamaPromptLookupDecoding(num_pred_tokens={settings.draft_tokens:d})"
        named.append(f"draft_model=llama_cpp.llama_speculative.{drafts}")
    return {"template": "llamacpp", "options": named}


def llamacpp_options(device: str, cache: str, **options: Any) -> list[str]:
    kind, _, index = device.partition(":")
    if kind == "cpu":
        options |= {"offload_kqv": False, "op_offload": False}
    else:
        options |= {"n_gpu_layers": -1, "split_mode": 0, "main_gpu": int(index or 0)}
    stored = _GGML_BF16 if cache == "bfloat16" else f"llama_cpp.GGML_TYPE_{_GGML_TYPES[cache]}"
    return [*keywords(options), f"type_k={stored}", f"type_v={stored}"]


def _count(value: Any) -> int:
    return sum(map(_count, value)) if isinstance(value, list | tuple) else 1
