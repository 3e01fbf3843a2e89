"""Whether this process can still use its GPUs."""

from __future__ import annotations

import sys


def sticky_cuda_error() -> RuntimeError | None:
    """Wait for the devices in use. Returns the error with which CUDA now answers every call, if there is one."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    try:
        for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
            if torch._C._cuda_hasPrimaryContext(index):
                torch.cuda.synchronize(index)
    except RuntimeError as error:
        return error
    return None
