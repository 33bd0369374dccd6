"""The forward pass of BERT and its close kin on packed sequences, which lie end to end with no padding."""
