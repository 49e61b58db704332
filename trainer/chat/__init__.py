"""Chat templates: which one to use, what it can write, and where it puts the assistant's turns."""

from trainer.chat.rewriting import Message, to_json
from trainer.chat.template import ChatTemplate, Refused, shared_length

__all__ = ["ChatTemplate", "Message", "Refused", "shared_length", "to_json"]
