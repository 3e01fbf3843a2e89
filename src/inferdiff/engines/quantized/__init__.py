"""transformers on a checkpoint in FP8, compressed-tensors, MXFP4, bitsandbytes or torchao."""
