"""ONNX Runtime GenAI: its folders, its model builder and its generator."""
