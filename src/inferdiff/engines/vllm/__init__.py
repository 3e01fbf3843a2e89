"""vLLM as a server that inferdiff starts."""
