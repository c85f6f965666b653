"""Writes valid calls, damages one mark, and judges how that is read.

python -m tests.support.slips [REPLIES]    the share that is mended, for each syntax
"""

import json
import random
import sys
from collections import Counter

from lungfish.messages.conversation import Tool
from tests.support.chat import chat_model, read
from tests.support.syntaxes import FAMILIES, Mark

_STRING, _STRINGS = {"type": "string"}, {"type": "array", "items": {"type": "string"}}
_PROPERTIES = {
    "run": {
        "command": _STRING,
        "timeout": {"type": "integer"},
        "env": {"type": "object"},
        "args": _STRINGS,
        "quiet": {"type": "boolean"},
    },
    "fs.read": {"path": _STRING},
    "now": {},
    "write": {"path": _STRING, "content": _STRING},
    "make-pdf": {"title": _STRING},
    "plan": {"steps": {"type": "array", "items": {"type": "object"}}},
}
TOOLS = [Tool(name=name, parameters={"type": "object", "properties": it}) for name, it in _PROPERTIES.items()]
TEXTS = (
    *("ls", "ls -l", "a.txt", "2024", "null", "true story", 'echo "hi"', "it's", "a, b", "x = {}", "${HOME}", "[1]"),
    *("    return 1\n", "one\n\ntwo", "<b>x</b>", "a < b", "> quoted", "C:\\new\\dir", "héllo 🐟", "f(a=1)", "key: 1"),
    "",
)
_BRACKETS = '<>/"=[]'


def random_call(dice):
    def value(schema):
        match schema["type"]:
            case "string":
                return dice.choice(TEXTS)
            case "array":
                return [value(schema["items"]) for _ in range(dice.randrange(3))]
            case "object":
                keys = dice.sample(["do", "CC", "path", "quiet"], dice.randrange(3))
                return {key: dice.choice([dice.choice(TEXTS[:3]), 7, {"on": "x"}, ["y", "z"]]) for key in keys}
        return dice.choice([0, 15]) if schema["type"] == "integer" else dice.random() < 0.5

    name = dice.choice(["run", "run", "write", "write", *_PROPERTIES])
    keys = dice.sample(list(properties := _PROPERTIES[name]), len(properties))
    return name, {key: value(properties[key]) for key in keys if name != "run" or dice.random() < 0.6}


def slipped(pieces, dice):
    """The text with one mark, or one bracket of a mark, dropped, doubled or swapped."""
    pieces, places = list(pieces), [place for place, piece in enumerate(pieces) if isinstance(piece, Mark)]
    place, kind = dice.choice(places), dice.choice(["dropped", "doubled", "swapped"])
    mark = pieces[place]
    brackets = [at for at, character in enumerate(mark) if character in _BRACKETS]
    if kind != "swapped":
        times = 2 * (kind == "doubled")
        at = dice.choice(brackets) if brackets and dice.random() < 0.3 else None
        pieces[place] = mark * times if at is None else mark[:at] + mark[at] * times + mark[at + 1 :]
    elif dice.random() < 0.5 and place != places[-1]:
        following = places[places.index(place) + 1]
        pieces[place], pieces[following] = pieces[following], mark
    else:
        pieces[place] = dice.choice([piece for piece in pieces if type(piece) is type(mark) and piece[0] not in "cf`"])
    return kind, "".join(pieces)


def calls_of(reply):
    return [(call.name, json.loads(call.json)) for call in reply.calls if call.complete]


def verdict(family, intended, text, reply):
    if reply.ended.reason != "tool_use":
        return "malformed"
    calls = calls_of(reply)
    if repr(calls) == repr(intended):
        return "mended"
    tags = {piece for piece in family.pieces(intended) if isinstance(piece, Mark) and len(piece) > 8}
    holds_tags = any(tag in value for _, it in calls for value in it.values() if isinstance(value, str) for tag in tags)
    if family.write(*calls).replace(" ", "") == text.replace(" ", "") and not holds_tags:
        return "another call"
    shapes = [[(name, list(arguments)) for name, arguments in it] for it in (calls, intended)]
    if shapes[0] == shapes[1] and all(
        value == wanted[key] or (isinstance(value, str) and not isinstance(wanted[key], str) and value in text)
        for (_, arguments), (_, wanted) in zip(calls, intended, strict=True)
        for key, value in arguments.items()
    ):
        return "as written"
    return "wrong"


def trials(template, count, seed=0):
    """For each: the kind of slip, the verdict, the text, and the calls that were read."""
    family, dice = FAMILIES[template], random.Random(seed)
    admitted = chat_model(template).admit(tools=TOOLS)
    for _ in range(count):
        calls = [random_call(dice) for _ in range(dice.choice([1, 1, 2]))]
        kind, text = slipped(family.pieces(calls), dice)
        if text != family.write(*calls):
            reply = read(admitted, family.thought.format("Plan.") + text, cuts=[])
            yield kind, verdict(family, calls, text, reply), text, calls_of(reply)


if __name__ == "__main__":
    total = Counter()
    for template in FAMILIES:
        found = Counter(it[:2] for it in trials(template, int(sys.argv[1]) if sys.argv[1:] else 3000))
        total += found
        verdicts = Counter(verdict for _, verdict in found.elements())
        print(f"{template:20}", *(f"{name} {count / found.total():.1%}" for name, count in verdicts.most_common()))
    for kind in ("dropped", "doubled", "swapped"):
        verdicts = Counter({name: count for (slip, name), count in total.items() if slip == kind})
        print(f"{kind:20}", *(f"{name} {count / verdicts.total():.1%}" for name, count in verdicts.most_common()))
