"""The readers of data files, and the plan of batches. This package imports no torch."""
