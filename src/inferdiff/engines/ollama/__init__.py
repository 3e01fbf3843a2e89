"""Ollama as a server that inferdiff starts."""
