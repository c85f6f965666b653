"""A runner's engine for pooling models. It obeys the same commands as the one for chat, and keeps no state."""
