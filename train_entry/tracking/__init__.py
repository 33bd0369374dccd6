"""Sends metrics to TensorBoard and Weights & Biases."""
