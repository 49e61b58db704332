"""Tokenizes examples into the rows that a trainer takes."""

from trainer.tokenize.dataset import TokenizedDataset
from trainer.tokenize.preparation import prepare

__all__ = ["TokenizedDataset", "prepare"]
