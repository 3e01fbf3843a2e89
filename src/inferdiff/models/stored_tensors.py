"""Whether a loaded model is all of its checkpoint. transformers only logs a warning where it is not."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from inferdiff.core.errors import UsageError
from inferdiff.core.words import plural, some

REPORTING = {"output_loading_info": True, "ignore_mismatched_sizes": True}
"""With these arguments ``from_pretrained`` also returns what did not fit, where its own error would name no tensor."""

_OLD_BUFFERS = re.compile(
    r"\.((attn|attention)\.bias|masked_bias|causal_mask|inv_freq|(cos|sin)_cached|position_ids|_float_tensor|version)$"
)
"""Masks and tables that earlier releases stored, and that a model now computes from its config."""
_OTHER_SENSES = re.compile(r"(^|\.)(embed_)?(vision|visual|audio|multi_modal)")


def require_whole(folder: Path, model: Any, report: Mapping[str, Any]) -> None:
    """``report`` is what ``from_pretrained`` returns beside the model, less what a class declares ignorable."""
    if mismatched := sorted(report["mismatched_keys"]):
        name, *shapes = [mismatched[0]] if isinstance(mismatched[0], str) else mismatched[0]  # some give only the name
        stored = f"has the shape {tuple(shapes[0])}" if shapes else "has another shape"
        raise UsageError(
            f"The weights of {folder} disagree with its config.json in {plural(len(mismatched), 'tensor')}: "
            f"{name} {stored}, where the config needs {tuple(shapes[1]) if shapes else _shape(model, name)}."
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    require_used(folder, model, [*report["unexpected_keys"], *_overwritten_head(folder, model)])


def require_used(folder: Path, model: Any, left_over: Iterable[str]) -> None:
    """``left_over`` are the stored tensors that the model has no place for."""
    if unused := sorted(name for name in left_over if not _is_spare(name, model)):
        raise UsageError(
            f"{folder} has stored weights that are unused: the model that its config.json describes has no place for "
            f"{plural(len(unused), 'tensor')} ({some(unused, 2)}). A check would be of another model than the one that "
            "was saved. Correct the config, or remove these tensors if they play no part in generating text."
        )


def _is_spare(name: str, model: Any) -> bool:
    """Whether generating text needs no such tensor: a buffer, a part for images or sound, or a layer for drafts."""
    config = model.config
    if _OLD_BUFFERS.search(name) or any(name == buffer for buffer, _ in model.named_buffers()):
        return True
    if _OTHER_SENSES.search(name):
        return True
    drafting, layer = getattr(config, "num_nextn_predict_layers", 0), re.search(r"\blayers\.(\d+)\.", name)
    return bool(drafting and layer and 0 <= int(layer[1]) - config.num_hidden_layers < drafting)


def _shape(model: Any, name: str) -> tuple[int, ...]:
    """A checkpoint's names may lack the model's prefix."""
    return next((tuple(tensor.shape) for own, tensor in model.state_dict().items() if own.endswith(name)), ())


def _overwritten_head(folder: Path, model: Any) -> Iterator[str]:
    """Where the config says so, transformers 4 ties the output layer to the embedding, whatever is stored for it."""
    head, weight = "lm_head.weight", getattr(getattr(model, "lm_head", None), "weight", None)
    if weight is None or weight.is_meta or weight is not model.get_input_embeddings().weight:
        return
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, framework="pt") as tensors:
            if head in tensors.keys() and not tensors.get_tensor(head).to(weight).allclose(weight, 0, 0, True):  # noqa: SIM118 (not a dict)
                yield head
