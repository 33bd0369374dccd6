"""The loss of language models, and generation from them."""
