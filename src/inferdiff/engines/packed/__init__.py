"""The engines that run packed GPTQ and AWQ checkpoints."""
