"""From a reply's text to events.

Each parser is a generator that reads like a recursive descent, and yields whenever it has to wait for more text. So
no result depends on where the text was cut, and no text is read twice.
"""
