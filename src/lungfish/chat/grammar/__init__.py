"""Grammars for llguidance that hold a reply to its schemas. They describe text, as the reader of a reply sees it."""
