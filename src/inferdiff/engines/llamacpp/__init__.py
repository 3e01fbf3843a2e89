"""The llama.cpp engine and its tokenizer, through llama-cpp-python."""
