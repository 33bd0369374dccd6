"""Loading, preparing and running models, and the token sequences that they take."""
