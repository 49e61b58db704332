"""Goes once nothing imports it."""

from trainer.spec.data import PromptTemplate as PromptTemplate
