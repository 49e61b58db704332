"""Tokenizes examples into the rows that a trainer takes."""

from trainer.tokenize.dataset import TokenizedDataset
from trainer.tokenize.preparation import prepare
from trainer.tokenize.questions import Sample, sample

__all__ = ["Sample", "TokenizedDataset", "prepare", "sample"]
