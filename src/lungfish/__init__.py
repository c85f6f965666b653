"""A local LLM server on MLX that stays inside its memory and keeps streaming when a process dies."""
