"""The original exllama, run from a checkout of turboderp's source."""
