"""ctransformers, which holds the code of the ggml examples."""
