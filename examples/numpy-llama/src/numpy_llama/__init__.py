"""A small inference engine for Llama checkpoints, and its adapter for inferdiff."""
