"""OpenAI's API for models, completions and chat completions."""

from treadle.server.openai_api.routes import router

__all__ = ["router"]
