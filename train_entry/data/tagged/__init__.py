"""Sentences with a tag for each word. `read_sentences` streams them from a file of any format."""

from train_entry.data.tagged.plain_texts import sentence_of_text
from train_entry.data.tagged.reader import read_sentences
from train_entry.data.tagged.sentences import Sentence, TaggedData

__all__ = ["Sentence", "TaggedData", "read_sentences", "sentence_of_text"]
