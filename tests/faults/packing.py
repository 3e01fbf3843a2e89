"""Faults in packed GPTQ tensors. Each changes a dict of one layer's tensors, in a file or in a loaded engine."""

import shutil

import torch
from safetensors.torch import load_file, save_file

PARTS = ("qweight", "qzeros", "scales", "g_idx")
LAYER = "model.layers.1.mlp.down_proj"


def zero_point_off_by_one(name, layer):
    words = layer["qzeros"].long()
    shifted = sum((((words >> shift) + 1) & 15) << shift for shift in range(0, 32, 4))
    layer["qzeros"].copy_(shifted.to(torch.int32))


def act_order_ignored(name, layer):
    layer["g_idx"].copy_(layer["g_idx"].sort().values)


def swapped_nibbles(name, layer):
    words = layer["qweight"]
    words.copy_(((words & 0x0F0F0F0F) << 4) | ((words >> 4) & 0x0F0F0F0F))


def one_layers_scales_wrong(name, layer):
    if name.endswith(LAYER):
        layer["scales"].mul_(1.25)


FAULTS = (zero_point_off_by_one, act_order_ignored, swapped_nibbles, one_layers_scales_wrong)


def in_a_copy(folder, path, fault):
    shutil.copytree(folder, path)
    [file] = path.glob("*.safetensors")
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        fault(name, {part: tensors.get(f"{name}.{part}") for part in PARTS})
    save_file(tensors, file, {"format": "pt"})
    return path


def in_the_runtime(fault):
    """Code for a worker, which has auto-gptq misread a correct file."""
    return f"""
import runpy, auto_gptq
fault, load = runpy.run_path({__file__!r})[{fault.__name__!r}], auto_gptq.AutoGPTQForCausalLM.from_quantized
def faulty(*arguments, **options):
    loaded = load(*arguments, **options)
    for name, module in loaded.named_modules():
        if hasattr(module, "qweight"):
            fault(name, module._buffers)
    return loaded
auto_gptq.AutoGPTQForCausalLM.from_quantized = faulty
"""
