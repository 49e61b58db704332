"""From examples to the rows of tokens that a trainer takes."""

from trainer.data.prepared import Counts, Prepared, prepare
from trainer.data.samples import Sample, sample

__all__ = ["Counts", "Prepared", "Sample", "prepare", "sample"]
