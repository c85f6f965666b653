"""The OpenAI chat completions and completions dialect."""
