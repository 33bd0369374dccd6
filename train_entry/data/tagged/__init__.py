"""Sentences with a tag for each word. `read_sentences` streams them from a file of any format."""

from train_entry.data.tagged.reader import read_sentences
from train_entry.data.tagged.sentences import Sentence, TaggedData
from train_entry.data.tagged.plain_texts import sentence_of_text

__all__ = ['read_sentences', 'Sentence', 'TaggedData', 'sentence_of_text']
