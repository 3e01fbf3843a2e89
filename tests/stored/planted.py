"""The faults in transformers under which the findings in format-1/ were written. Each function gives a patch."""

from unittest import mock

from tokenizers.normalizers import Replace
from transformers import AutoTokenizer
from transformers.cache_utils import DynamicLayer
from transformers.models.llama.modeling_llama import LlamaModel


def crash():
    """The cache raises once it holds more than 12 tokens."""
    update = DynamicLayer.update

    def faulty(layer, *arguments, **keywords):
        if layer.get_seq_length() > 12:
            raise IndexError("the cache is full")
        return update(layer, *arguments, **keywords)

    return mock.patch.object(DynamicLayer, "update", faulty)


def scores():
    """The cache spoils the values after its first 12 tokens."""
    update = DynamicLayer.update

    def faulty(layer, keys, values, *arguments, **keywords):
        return update(layer, keys, values * 1.01 if layer.get_seq_length() > 12 else values, *arguments, **keywords)

    return mock.patch.object(DynamicLayer, "update", faulty)


def order():
    """After a cached pass of several rows, a model spoils its cached passes of one row."""
    forward = LlamaModel.forward

    def faulty(model, *arguments, **keywords):
        output = forward(model, *arguments, **keywords)
        if keywords.get("use_cache") and len(output.last_hidden_state) > 1:
            model.has_searched = True
        elif keywords.get("use_cache") and getattr(model, "has_searched", False):
            output.last_hidden_state = output.last_hidden_state * 1.001
        return output

    return mock.patch.object(LlamaModel, "forward", faulty)


def text():
    """AutoTokenizer reads each 7 as an 8."""
    load = AutoTokenizer.from_pretrained

    def faulty(*arguments, **keywords):
        tokenizer = load(*arguments, **keywords)
        tokenizer.backend_tokenizer.normalizer = Replace("7", "8")
        return tokenizer

    return mock.patch.object(AutoTokenizer, "from_pretrained", faulty)
