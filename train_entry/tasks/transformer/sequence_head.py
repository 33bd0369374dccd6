"""What classification and regression share: a transformer with a head on a whole text, or on a pair of texts."""

import transformers

from train_entry.data.encoded.columns import Arrays, Table
from train_entry.models.text.tokenizing import report_cut_texts, tokenize
from train_entry.tasks.transformer.task import TransformerTask
from train_entry.tasks.transformer.text_rows import TextExample, TextRowsSpec


class SequenceHeadTask(TextRowsSpec, TransformerTask):
    """A transformer task whose model gives one row of outputs for each `TextExample`."""

    auto_class = transformers.AutoModelForSequenceClassification

    def tokenized(self, examples: list[TextExample]) -> Arrays:
        pairs = [example.pair or "" for example in examples] if self.data_keys.text_pair else None
        return tokenize(self.tokenizer, [example.text for example in examples], pairs, self.max_length)

    def report_lengths(self, table: Table) -> None:
        report_cut_texts(table)
