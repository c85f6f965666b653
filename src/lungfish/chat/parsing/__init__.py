"""The parts from which a syntax builds its parser.

A parser is a generator that reads like a recursive descent, and yields whenever it has to wait for more text. So no
result depends on where the text was cut.

One rule holds for every syntax. A slip that leaves one reading is mended. Text that has two readings is held back
until what follows decides it, and if nothing does, the call is malformed.
"""
