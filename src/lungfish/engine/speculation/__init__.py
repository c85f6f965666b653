"""Drafts tokens for the model to check several at a time.

Each position is drawn with its own noise, so the reply is the one that single steps would give.
"""
