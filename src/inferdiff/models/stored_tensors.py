"""Whether a loaded model is all of its checkpoint. transformers only logs a warning where it is not."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.words import plural, some
from inferdiff.models.safetensor_files import TensorFiles

REPORTING = {"output_loading_info": True, "ignore_mismatched_sizes": True}
"""With these arguments ``from_pretrained`` also returns what did not fit, where its own error would name no tensor."""

HEAD = "lm_head.weight"
UNTIED = f"config.json has tie_word_embeddings set, but the stored {HEAD} is not the embedding."
UNTIE = 'Set "tie_word_embeddings": false in config.json.'

_OLD_BUFFERS = re.compile(
    r"\.((attn|attention)\.bias|masked_bias|causal_mask|inv_freq|(cos|sin)_cached|position_ids|_float_tensor|version)$"
)
"""Masks and tables that earlier releases stored, and that a model now computes from its config."""
_OTHER_SENSES = re.compile(r"(^|\.)(embed_)?(vision|visual|audio|multi_modal)")
_FOR_DRAFTS = re.compile(r"(^|\.)mtp[._]")


def require_whole(folder: Path, model: Any, report: Mapping[str, Any]) -> None:
    """Raise ``UsageError`` unless the model holds its whole checkpoint, and nothing else.

    ``report`` is what ``from_pretrained`` returns beside the model, less what a class declares ignorable.
    """
    if mismatched := sorted(report["mismatched_keys"]):
        name, *shapes = [mismatched[0]] if isinstance(mismatched[0], str) else mismatched[0]  # some give only the name
        stored = f"has the shape {tuple(shapes[0])}" if shapes else "has another shape"
        raise UsageError(
            f"The weights of {folder} disagree with its config.json in {plural(len(mismatched), 'tensor')}: "
            f"{name} {stored}, where the config needs {tuple(shapes[1]) if shapes else _shape(model, name)}."
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    _require_used(folder, model, report["unexpected_keys"])
    if _has_lost_its_head(folder, model):
        raise UsageError(f"{folder}: {UNTIED} This release of transformers drops {HEAD}. {UNTIE}")


def _require_used(folder: Path, model: Any, left_over: Iterable[str]) -> None:
    """Raise ``UsageError`` if text needs any of ``left_over``: the stored tensors that the model has no place for."""
    buffers = {name for name, _ in model.named_buffers()}
    if unused := sorted(name for name in set(left_over) - buffers if not _is_spare(name, model)):
        raise UsageError(
            f"{folder} has stored weights that are unused: the model that its config.json describes has no place for "
            f"{plural(len(unused), 'tensor')} ({some(unused, 2)}). A check would be of another model than the one that "
            "was saved. Correct the config, or remove these tensors if they play no part in generating text."
        )


def _is_spare(name: str, model: Any) -> bool:
    """Whether generating text needs no such tensor: a buffer, a part for images or sound, or a layer for drafts."""
    config = model.config
    if _OLD_BUFFERS.search(name):
        return True
    declared = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    if _OTHER_SENSES.search(name) or _FOR_DRAFTS.search(name) or any(re.search(pattern, name) for pattern in declared):
        return True
    drafting = getattr(config, "num_nextn_predict_layers", 0)
    layer = re.search(r"\blayers\.(\d+)\.", name)
    return bool(drafting and layer and 0 <= int(layer[1]) - config.num_hidden_layers < drafting)


def _shape(model: Any, name: str) -> tuple[int, ...]:
    """The shape of one of the model's tensors. A checkpoint's names may lack the model's prefix."""
    return next((tuple(tensor.shape) for own, tensor in model.state_dict().items() if own.endswith(name)), ())


def stores_two_tied_matrices(folder: Path, model: Any) -> bool | None:
    """Whether the output layer and the embedding are stored, and differ. ``None`` unless the config ties them.

    ``model`` needs no weights.
    """
    embedding = model.get_input_embeddings().weight
    if getattr(getattr(model, "lm_head", None), "weight", None) is not embedding:
        return None
    parameters = model.named_parameters(remove_duplicate=False)
    embedding_name = next(name for name, parameter in parameters if parameter is embedding)
    ending = ".".join(embedding_name.split(".")[-2:])
    stored = TensorFiles(folder)
    heads = [key for key in stored.files if key.endswith(HEAD)]
    embeddings = [key for key in stored.files if key.endswith(ending)]
    if not heads or not embeddings:
        return False
    head = stored.tensor(heads[0])
    if head.itemsize == 1:  # it is quantized
        return False
    candidates = (stored.tensor(key).to(head) for key in embeddings)
    return not any(other.shape == head.shape and other.allclose(head, 0, 0, equal_nan=True) for other in candidates)


def _has_lost_its_head(folder: Path, model: Any) -> bool:
    """Whether a stored output layer was dropped. Where the config ties it, transformers 4 ignores what is stored."""
    head = getattr(getattr(model, "lm_head", None), "weight", None)
    return head is not None and not head.is_meta and bool(stores_two_tied_matrices(folder, model))
