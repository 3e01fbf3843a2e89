"""The layout of GPTQ and AWQ checkpoints, which an adapter may import."""
