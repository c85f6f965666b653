"""The OpenAI Responses dialect, without stored state."""
