"""Puts a finished run to use: scores it, merges it, chats with it, exports it and pushes it to the hub."""
