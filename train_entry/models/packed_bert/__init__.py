"""The forward pass of BERT and its close kin on sequences laid end to end, with no padding."""
