"""Servers with the API of OpenAI: those that are named by a URL, and what those that inferdiff starts share."""
