"""Fine-tuning of encoder-decoder models, such as T5 and BART."""
