"""The former place of `trainer.runs.parents`."""

from trainer.runs.parents import Candidates as Candidates
