"""What the templates of transformers' scripts need to know of a model and a call."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import Version

from inferdiff.core.calls import Call
from inferdiff.core.errors import Finding
from inferdiff.core.kernels import HUB
from inferdiff.engines import scripts
from inferdiff.engines.scripts import Loaded, NeedsInferdiff, Steps
from inferdiff.engines.transformers.kernel_names import BACKENDS, RESTATED, implementation_of


class Script(scripts.Script):
    model_argument = "a folder or a hub id"
    settings = (
        *("new_tokens", "end_tokens", "prefix", "attention", "cache", "scored"),
        *("chunk", "draft", "draft_tokens", "compiled"),
        *("width", "length_penalty", "early_stopping", "allowed"),
    )

    def has_a_plain_pass(self, loaded: Loaded, call: Call) -> bool:
        """A plain pass is no fair reference for other weights than the original's, or for a cache in 8 bits."""
        return loaded.file is loaded.original and call.chosen.get("cache") != "float8"

    def facts(self, loaded: Loaded, finding: Finding, steps: Steps) -> dict[str, Any]:
        if steps.setup == "auto_tokenizer":
            return {}
        trace = finding.origin.trace
        if trace and RESTATED in trace.path:
            raise NeedsInferdiff("the kernel takes its calls of attention only as inferdiff restates them")
        settings = steps.arguments.get("settings", steps.arguments)
        facts = _model_facts(loaded.file.folder, self._release(loaded)) | _kernel_facts(settings.get("attention"))
        facts["has_experts"] = bool(trace and trace.routes)
        if "settings" in steps.arguments and "prompts" in steps.arguments:
            facts["batch"] = _batch(steps.arguments["prompts"], settings["prefix"], facts)
        if "constraint" in steps.arguments:
            facts["tokenizer_class"] = _tokenizer_class(loaded.file.folder)
        return facts

    def _release(self, loaded: Loaded) -> Version | None:
        """The release of transformers that showed the finding, unless that is inferdiff's own."""
        return Version(loaded.release) if loaded.release else None


def _model_facts(folder: Path, release: Version | None) -> dict[str, Any]:
    """The same choices as the adapter makes. ``releases.py`` says why older releases need other arguments."""
    import transformers

    from inferdiff.engines.transformers.releases import CACHE_NAMES, decoder_config
    from inferdiff.models.classes import auto_class, config_in

    config = config_in(folder)
    auto = auto_class(config)
    if (folder / "generation_config.json").is_file():
        generation = transformers.GenerationConfig.from_pretrained(folder)
    else:
        generation = transformers.GenerationConfig.from_model_config(config)
    vocabulary = decoder_config(config).vocab_size
    pad = generation.pad_token_id
    starts = (generation.decoder_start_token_id, generation.bos_token_id, 0)
    release = release or Version(transformers.__version__)
    return {
        "auto_class": auto.__name__,
        "encoder_decoder": config.is_encoder_decoder,
        "vocabulary": vocabulary,
        "pad": pad if isinstance(pad, int) and 0 <= pad < vocabulary else 0,
        "decoder_start": next(token for token in starts if token is not None),
        "cache_names": list(CACHE_NAMES),
        "is_release_4": release.major < 5,
        "drafts_need_an_end": release < Version("5.27"),
    }


def _kernel_facts(kernel: str | None) -> dict[str, Any]:
    return {
        "attention": kernel and implementation_of(kernel),
        "backend": BACKENDS.get(kernel or ""),
        "hub_kernels": kernel == HUB,
    }


def _tokenizer_class(folder: Path) -> str:
    """AutoTokenizer would go by the model's type, where the folder names no tokenizer of a model."""
    config = folder / "tokenizer_config.json"
    named = json.loads(config.read_bytes()).get("tokenizer_class") if config.is_file() else None
    return "PreTrainedTokenizerFast" if named in ("TokenizersBackend", "PreTrainedTokenizerFast") else "AutoTokenizer"


def _batch(prompts: list[list[int]], prefix: list[int], facts: Mapping[str, Any]) -> dict[str, Any]:
    """The padded inputs of ``generate``. An encoder's are padded on the right, and a decoder's on the left."""
    has_encoder = facts["encoder_decoder"]
    pad = facts["pad"]
    rows = prompts if has_encoder else [prompt + prefix for prompt in prompts]
    width = max(map(len, rows))
    input_ids = []
    mask = []
    for row in rows:
        missing = width - len(row)
        if has_encoder:
            input_ids.append(row + [pad] * missing)
            mask.append([1] * len(row) + [0] * missing)
        else:
            input_ids.append([pad] * missing + row)
            mask.append([0] * missing + [1] * len(row))
    # Without a mask, generate hides each pad token. Some recurrent models of transformers 4 refuse one.
    needs_a_mask = any(pad in row for row in input_ids)
    return {
        "input_ids": input_ids,
        "attention_mask": mask if needs_a_mask else None,
        "start": 1 + len(prefix) if has_encoder else width,
    }
