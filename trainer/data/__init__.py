"""From the user's files to the rows that a trainer takes: files -> records -> examples -> tokens."""

from trainer.data.prepared import Counts, Prepared, prepare
from trainer.data.samples import Sample, sample

__all__ = ["Counts", "Prepared", "Sample", "prepare", "sample"]
