"""The examples of `data.sources` as one split, and the plan that draws them by their weights."""
