"""Fine-tuning and pretraining of decoders, on raw text, completions and chats."""
