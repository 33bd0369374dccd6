"""What language tasks share: target tokens, token files, generation and its metrics.

An `ExampleTokenizer` turns examples into ids and targets, and a `TextGenerator` generates, parses and scores answers.
A task that trains a decoder gets both from the `Decoder` that it holds.
"""
