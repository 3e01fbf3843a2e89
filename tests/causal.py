"""Make the encoder of a CTranslate2 folder causal, as a flash attention kernel does that is always told to be."""

import re
import shutil
import struct

import numpy as np

from inferdiff.models.ctranslate2.folder import DTYPES, Ct2Folder


def with_causal_encoder(source, path, later=-1e4):
    """A copy in which each layer of the encoder adds ``later`` to its attention scores for later tokens.

    That is a position bias, like T5's. The engine drops its own position encodings if the first layer has one, so a
    layer that does nothing comes first.
    """
    folder = Ct2Folder(source)
    data = folder.file.read_bytes()
    variables = {}
    for name, stored in ({name: name for name in folder.variables} | folder._aliases).items():
        each = folder.variables[stored]
        shape, dtype, values = each.shape, each.dtype, data[each.offset : each.offset + each.size]
        if not (layer := re.fullmatch(r"encoder/layer_(\d+)/(.*)", name)):
            variables[name] = shape, dtype, values
            continue
        scope = f"encoder/layer_{int(layer[1]) + 1}"
        variables[f"{scope}/{layer[2]}"] = shape, dtype, values
        variables |= _bias(f"{scope}/self_attention", int(folder.values(_own(folder, "encoder/num_heads"))), later)
        if layer[1] == "0":
            is_output = re.search(r"linear_1/(weight|bias)$", name)
            variables[name] = shape, dtype, bytes(len(values)) if is_output else values
    header = data[: 6 + struct.unpack_from("<H", data, 4)[0] + 4]  # the version, the kind of model and its revision
    parts = [header, struct.pack("<I", len(variables))]
    for name, (shape, dtype, values) in variables.items():
        layout = f"<H{len(name) + 1}sB{len(shape)}IBI"
        parts += [
            struct.pack(layout, len(name) + 1, name.encode(), len(shape), *shape, DTYPES.index(dtype), len(values))
        ]
        parts += [values]
    shutil.copytree(source, path)
    (path / "model.bin").write_bytes(b"".join([*parts, struct.pack("<I", 0)]))
    return path


def _own(folder, name):
    return folder._aliases.get(name, name)


def _bias(scope, heads, later):
    """Of four buckets of distances, the last two are for later tokens."""
    table = np.repeat(np.float32([0, 0, later, later]), heads)
    return {
        f"{scope}/relative_attention_bias": ((4, heads), "float32", table.tobytes()),
        f"{scope}/relative_attention_max_distance": ((), "int32", struct.pack("<i", 8)),
    }
