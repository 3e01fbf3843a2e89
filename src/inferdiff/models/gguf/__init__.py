"""Between transformers checkpoints and GGUF files, in both directions."""
