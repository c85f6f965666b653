"""Feeds each syntax's parser with jumbled replies, and with replies that repeat a few marks ever more often.

python -m tests.support.fuzz [SECONDS [SEED [TEMPLATE ...]]]    for each syntax; exits 1 on a finding
"""

import faulthandler
import json
import random
import sys
import time
from collections import Counter

from tests.support.chat import chat_model, read
from tests.support.slips import TOOLS, random_call
from tests.support.syntaxes import FAMILIES

_NOISE = (" ", "\n", "\n\n", "`", "```", "\\", "\\u", "\\ud83d", "'", "<", ">", "[", "{", "(", "9" * 40, "word", "🐟")
_SHORT, _TIMES, _TOLERANCE = 3000, 8, 2.2  # Characters; how much longer the long reply is; the most cost a character.
_HANG = 120  # Seconds.


def _pieces(family, dice):
    thought = family.thought.split("{}")
    calls = family.pieces([random_call(dice) for _ in range(dice.choice([1, 2]))])
    return [it for it in (thought[0], "Plan.", *thought[1:], *calls, *family.answer.split("{}")) if it]


def jumbled(family, dice):
    pieces = _pieces(family, dice)
    for _ in range(dice.choice([1, 2, 3, 8, 30])):
        start, source = dice.randrange(len(pieces) + 1), dice.randrange(len(pieces) + 1)
        borrowed = pieces[source : source + dice.randrange(6)]
        pieces[start : start + dice.randrange(3)] = dice.choice([borrowed, [dice.choice(_NOISE)]])
    text = "".join(pieces)
    return text[: dice.choice([None, dice.randrange(len(text) + 1)])] or "."


def check(admitted, text, dice):
    """It reads the same however it is cut, and only whole calls are offered to be run."""
    # Where one call ends the reply, the cuts decide whether it does so before the limit.
    cut_off, size = admitted.reply_format.parallel_calls and dice.random() < 0.3, len(text.encode())
    whole = read(admitted, text, cuts=[], cut_off=cut_off)
    assert read(admitted, text, cuts=dice.choices(range(size), k=size // 3), cut_off=cut_off) == whole, "cuts"
    for call in whole.calls:
        assert call.complete == _is_object(call.json), "JSON"
        call.json.encode()
    if whole.ended.reason == "tool_use":
        assert {call.complete for call in whole.calls} == {True}, "a damaged call is offered"
        assert not cut_off, "a reply that was cut off is offered"


def _is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def repeating(family, dice):
    """What stands before, is repeated, and stands after."""
    pieces = _pieces(family, dice)
    start, source = dice.randrange(len(pieces) + 1), dice.randrange(len(pieces))
    run = pieces[source : source + dice.choice([1, 2, 3, 5, 9, 20])]
    motif = dice.choice([run, [*run, dice.choice(_NOISE)], dice.choices([*pieces, *_NOISE], k=dice.randint(1, 4))])
    return "".join(pieces[:start]), "".join(motif), "".join(pieces[start:]) * dice.randrange(2)


def growth(admitted, before, motif, after, size=_SHORT):
    """The time for a character of a long reply, over that of a short one."""

    def cost(length):
        text, began = before + motif * (length // len(motif)) + after, time.process_time()
        read(admitted, text, cuts=range(0, len(text), 4))
        return (time.process_time() - began) / len(text)

    return cost(size * _TIMES) / cost(size)


def fuzz(template, seconds, seed):
    family, dice, counts = FAMILIES[template], random.Random(f"{template} {seed}"), Counter()
    admitted = [chat_model(template).admit(tools=TOOLS, parallel_calls=it) for it in (True, True, False)]
    began = time.process_time()
    while (spent := time.process_time() - began) < seconds:
        faulthandler.dump_traceback_later(_HANG, exit=True)
        kind = "jumbled" if spent < seconds / 2 else "repeating"
        counts[kind] += 1
        case = (jumbled if kind == "jumbled" else repeating)(family, dice)
        try:
            if kind == "jumbled":
                check(dice.choice(admitted), case, dice)
            else:  # A second, longer pair tells growth from noise, and from a cost that has a bound.
                assert any(growth(admitted[0], *case, size) < _TOLERANCE for size in (_SHORT, _SHORT * 3)), "too slow"
        except Exception as error:
            counts["findings"] += 1
            print(f"{template}: {error!r} on {case!r}", flush=True)
    print(f"{template:20}", *(f"{name} {count}" for name, count in counts.items()), flush=True)
    return counts["findings"]


if __name__ == "__main__":
    seconds, seed = map(int, [*sys.argv[1:3], *["120", "0"][len(sys.argv) - 1 :]])
    sys.exit(any([fuzz(template, seconds, seed) for template in sys.argv[3:] or FAMILIES]))  # noqa: C419
