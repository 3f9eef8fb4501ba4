"""Learns a chat template's habits by rendering made-up messages."""
