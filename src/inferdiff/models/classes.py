"""Which class of transformers generates text from a checkpoint."""

from __future__ import annotations

from typing import Any

import transformers


def auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForImageTextToText if reads_images(config) else transformers.AutoModelForCausalLM


def reads_images(config: Any) -> bool:
    """Whether only its class for images and text can load it. That also runs without an image."""
    with_images = getattr(getattr(transformers, "AutoModelForImageTextToText", None), "_model_mapping", ())
    return type(config) not in transformers.AutoModelForCausalLM._model_mapping and type(config) in with_images
