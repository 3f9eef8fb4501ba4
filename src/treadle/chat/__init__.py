"""A model's side of a chat: its template, its way of replying, tool calls and images."""

from treadle.chat.core import Chat, ChatConfig
from treadle.chat.messages import Tools, as_messages

__all__ = ["Chat", "ChatConfig", "Tools", "as_messages"]
