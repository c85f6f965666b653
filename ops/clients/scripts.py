"""Models that drive a client, in Qwen3.8's template and its syntax for calls."""

from pathlib import Path

from ops.clients.clients import Client
from tests.support.scripted import scripted_model

FILE = "lungfish-note.txt"
# Long enough for a kill to fall inside it, and with what a parser might be tempted to change.
CONTENT = '2024\n  "quoted" \\n <b>é 🐟</b>\n\n' + "".join(f"line {number}\n" for number in range(150))
ANSWER = "The work is ALL-DONE."
PART_SIZE = 8000  # No client cuts a tool's output this short.
SCREENSHOT = "lungfish-screenshot.png"
# The answers when the prompt has the tower's output, a note in the place of an image, and neither.
SEEN, NOTED, NOTHING = "I saw it, and am ALL-DONE.", "I read a note, so ALL-DONE.", "No picture, ALL-DONE."

_TEMPLATE = "qwen3_8"


def writer(client: Client) -> Path:
    """Writes the file, and then answers."""
    if client.write:
        tool, path = client.write
        call = _call(tool, {path: FILE, "content": CONTENT})
    else:
        call = _shell(client, f"cat > {FILE} <<'END'\n{CONTENT}END")
    cues = {"lungfish-note": _after_thought("That went well.", ANSWER)}
    return scripted_model(_after_thought("A file is wanted.", call), _TEMPLATE, cues=cues)


def reader(client: Client) -> Path:
    """Reads one part, then too many at once. Whatever it is asked next, its reply serves as a summary."""
    first = _after_thought("I start small.", _shell(client, "cat lungfish-first"))
    flood = "\n".join(_shell(client, f"cat {name}") for name in parts(client)[1:])
    second = _after_thought("Now the rest.", f"I have read some, and am READING-ON.\n\n{flood}")
    cues = {"lungfish-first": second, "READING-ON": _after_thought("Enough.", ANSWER)}
    return scripted_model(first, _TEMPLATE, cues=cues | {"ALL-DONE": _after_thought("As before.", f"{ANSWER} Truly.")})


def parts(client: Client) -> list[str]:
    return ["lungfish-first", *(f"more-{number}" for number in range(client.flood * 1000 // PART_SIZE))]


def talker() -> Path:
    return scripted_model(_after_thought("Nothing to do.", ANSWER), _TEMPLATE)


def onlooker(note: str | None) -> Path:
    """Says what became of an image. It sees, unless it is given the note to look for."""
    return _looking(_after_thought("Only words.", NOTHING), {}, note)


def viewer(client: Client, note: str | None) -> Path:
    """The same, once it has asked a tool for the screenshot."""
    tool, path = client.view
    call = _after_thought("A look is wanted.", _call(tool, {path: SCREENSHOT}))
    # Its answer, which also serves as a summary, keeps it from asking again after a compaction.
    cues = {"lungfish-screenshot": _after_thought("Only words.", NOTHING)}
    cues["ALL-DONE"] = _after_thought("It has gone.", f"{NOTHING} Not now.")
    return _looking(call, cues, note)


def _looking(first: str, cues: dict[str, str], note: str | None) -> Path:
    if note:
        return scripted_model(first, _TEMPLATE, cues=cues | {note: _after_thought("A pity.", NOTED)})
    return scripted_model(first, _TEMPLATE, cues=cues, on_image=_after_thought("Colours!", SEEN))


def _after_thought(thought: str, reply: str) -> str:
    return f"{thought}\n</think>\n\n{reply}"


def _shell(client: Client, line: str) -> str:
    tool, argument = client.shell
    return _call(tool, {argument: line})


def _call(tool: str, arguments: dict[str, str]) -> str:
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function={tool}>\n{parameters}</function>\n</tool_call>"
