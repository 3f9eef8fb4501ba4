"""Trains an agent that was written for OpenAI's or Anthropic's API, by being the API that it calls."""

from treadle.environments.gateway.agent import Agent

__all__ = ["Agent"]
