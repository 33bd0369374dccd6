"""LoRA: which layers get an adapter, and how it is saved, loaded and merged."""
