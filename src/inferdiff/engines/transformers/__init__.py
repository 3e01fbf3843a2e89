"""The transformers engine, and the reference that every engine is compared with."""
