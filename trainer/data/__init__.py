"""Tokenizes examples into the rows that a trainer takes."""

from trainer.data.preparation import prepare
from trainer.data.prepared import Prepared
from trainer.data.samples import Sample, sample

__all__ = ["Prepared", "Sample", "prepare", "sample"]
