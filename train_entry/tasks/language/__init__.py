"""What language tasks share: target tokens, token files, generation and its metrics."""
