"""The templates of the toy engine's scripts."""
