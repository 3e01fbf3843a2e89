"""Servers with the completions API of OpenAI: llama-server, vLLM and SGLang."""
