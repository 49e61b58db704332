"""Chooses a chat template, writes conversations with it, and finds the assistant's turns."""

from trainer.chat.renderer import TemplateRefusal
from trainer.chat.writer import ChatTemplate
from trainer.datasets.messages import Message, shared_length, to_json

__all__ = ["ChatTemplate", "Message", "TemplateRefusal", "shared_length", "to_json"]
