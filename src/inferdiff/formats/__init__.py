"""Readers of other engines' model files. A damaged file is a ``UsageError`` here, before any engine can die of it."""
