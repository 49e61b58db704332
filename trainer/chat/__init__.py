"""Chooses a chat template, writes conversations with it, and finds the assistant's turns."""

from trainer.chat.renderer import Refused
from trainer.chat.template import ChatTemplate
from trainer.datasets.messages import Message, shared_length, to_json

__all__ = ["ChatTemplate", "Message", "Refused", "shared_length", "to_json"]
