"""Calls as models really write them: mended where one reading is left, and never run with other arguments."""

import json
import random
from collections import Counter

import pytest

from lungfish.chat.events import CallEnded
from lungfish.messages.conversation import Thinking
from tests.support import fuzz
from tests.support.chat import STREAMED, chat_model, read, read_pieces
from tests.support.slips import TOOLS, calls_of, trials
from tests.support.syntaxes import FAMILIES, Mark

LS, NOW = ("run", {"command": "ls"}), ("now", {})
QUOTE, PLANNED = '<|"|>', "Plan.\n</think>\n\n"


def written(template, *calls, old="", new=""):
    """Valid calls, in which the last `old` has become `new`."""
    text = FAMILIES[template].write(*calls)
    assert old in text
    return new.join(text.rsplit(old, 1)) if old else text


def thought(template, text="Plan."):
    return FAMILIES[template].thought.format(text)


def xml(*calls, **change):
    return written("qwen3_coder", *calls, **change)


def running(command):
    return "run", {"command": command}


def admit(template, **fields):
    return chat_model(template).admit(tools=TOOLS, thinking=Thinking(enabled=True), **fields)


def read_however_cut(template, text, **fields):
    admitted = admit(template, **fields)
    whole = read(admitted, text, cuts=[])
    for cuts in (None, *([cut] for cut in range(1, len(text.encode())))):
        assert read(admitted, text, cuts=cuts) == whole
    return whole


HELLO = ("write", {"path": "a.txt", "content": "hello"})
INDENTED = ("write", {"path": "null", "content": "    return 1\n"})
MENTION = ("write", {"path": "a.xml", "content": "<parameter>x</parameter> tail"})
LISTED = ("run", {"args": ["a", "b"], "command": "sh"})
STEPS = ("plan", {"steps": [{"do": "build"}]})
BROKEN = ("run", {"env": '{"CC": clang}', "command": "make"})
DOTTED = ("fs.read", {"path": "a"})
TIMED, WITH_ARGS = ("run", {"command": "ls", "timeout": 5}), ("run", {"args": ["-l"]})
# A template, a reply, and the calls in it.
READABLE = {
    "DSML": ("deepseekv4", "Plan.</think>\n\n" + written("deepseekv4", LS), [LS]),
    "a dot in a name": ("mistral_medium_3_5", '[TOOL_CALLS]fs.read[ARGS]{"path": "a"}', [DOTTED]),
    "a call's id": ("mistral_ids", '[TOOL_CALLS]run[CALL_ID]a1b2c3d4e[ARGS]{"command": "ls"}', [LS]),
    "an unclosed thought": ("mistral_medium_3_5", '[THINK]Plan.[TOOL_CALLS]run[ARGS]{"command": "ls"}', [LS]),
    "a thought that closes last": ("qwen3_6", f"Plan.\n{xml(LS)}\n</think>\n\n", [LS]),
    "an equals sign and plain quotes": (
        "gemma4_v5",
        f'<|tool_call>call:write{{content:{QUOTE}hi{QUOTE},path="a.txt"}}<tool_call|>',
        [("write", {"content": "hi", "path": "a.txt"})],
    ),
    "no opening quote": (
        "gemma4_v5",
        f"<|tool_call>call:run{{command:ls -l{QUOTE}}}<tool_call|>",
        [("run", {"command": "ls -l"})],
    ),
    "no value's opener": ("glm4_7", "Plan.</think>" + written("glm4_7", LS, old="<arg_value>"), [LS]),
    "Python, by a template that shows no calls": ("lfm2", written("lfm2_2_5", LS), [LS]),
    "Python in single quotes": ("lfm2_2_5", "<|tool_call_start|>[run(command='ls')]<|tool_call_end|>", [LS]),
    "JSON on several lines": ("llama3_1", '{\n  "name": "run",\n  "parameters": {"command": "ls"}\n}', [LS]),
    "a Python tag": ("llama3_1", "<|python_tag|>" + written("llama3_1", LS), [LS]),
    "a closer in a value": ("minimax_m2", PLANNED + written("minimax_m2", MENTION), [MENTION]),
    "indentation, and the word null": ("minimax_m2", PLANNED + written("minimax_m2", INDENTED), [INDENTED]),
    "a recipient on a thought": (
        "gptoss",
        "<|channel|>analysis to=functions.run<|message|>We should think first.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.run<|message|>{"command":"ls"}<|call|>',
        [LS],
    ),
    "an array in a string": ("qwen3_coder", xml(("plan", {"steps": json.dumps('[{"do": "build"}]')})), [STEPS]),
    "a last comma": ("qwen3_coder", xml(LISTED, old='"b"', new='"b",'), [LISTED]),
    "JSON that does not parse": ("qwen3_coder", xml(BROKEN), [BROKEN]),
    "a key without its bracket": ("qwen3_6", PLANNED + xml(LS, old="command>", new="command"), [LS]),
    "no last closer": ("qwen3_coder", xml(LS, old="</parameter>\n"), [LS]),
    "a closer with the key's name": ("qwen3_coder", xml(LS, old="ls\n", new="ls\n</command>\n"), [LS]),
    "a short closer": ("qwen3_coder", xml(TIMED, old="ls\n</parameter>", new="ls\n</param>"), [TIMED]),
    "another syntax's closer": ("qwen3_coder", xml(LS, old="</function>", new="</invoke>"), [LS]),
    "a space after a key's tag": ("qwen3_coder", xml(LS, old="command>", new="command> "), [LS]),
    "a value that is the closer": ("qwen3_coder", xml(running("</parameter>")), [running("</parameter>")]),
    "a closer as a last word": ("qwen3_coder", xml(running("echo </parameter>")), [running("echo </parameter>")]),
    "a key with a space": ("qwen3_coder", xml(("run", {"work dir": "/"})), [("run", {"work dir": "/"})]),
    "no key's opener": ("glm4_7", "</think>" + written("glm4_7", LS, old="<arg_key>"), [LS]),
    "the wrong closer of a key": ("glm4_7", "</think>" + written("glm4_7", LS, old="/arg_key", new="/arg_value"), [LS]),
    "no closing quote before a number": ("gemma4_v5", written("gemma4_v5", TIMED, old=QUOTE), [TIMED]),
    "a list in the tags": ("qwen3", '<tool_call>[{"name": "run", "args": {"command": "ls"}}]</tool_call>', [LS]),
    "doubled braces": ("qwen3", '<tool_call>{{"name": "run", "arguments": {"command": "ls"}}}</tool_call>', [LS]),
    "an older Mistral's list": ("mistral_medium_3_5", written("mistral_list", LS), [LS]),
    "noise in a header": ("gptoss", '<|channel|>comment? to=functions.run code<|message|>{"command": "ls"}', [LS]),
    "a quote after an array": ("gptoss", written("gptoss", WITH_ARGS, old="]", new=']"'), [WITH_ARGS]),
    "a doubled closer": ("qwen3_6", PLANNED + xml(LS, old="</parameter>\n", new="</parameter>\n" * 2), [LS]),
}


@pytest.mark.parametrize(("template", "text", "calls"), READABLE.values(), ids=READABLE)
def test_a_reply_with_one_reading_gives_its_calls(template, text, calls):
    reply = read_however_cut(template, text)
    assert (repr(calls_of(reply)), reply.text, reply.ended.reason) == (repr(calls), "", "tool_use")


DOUBTFUL = {
    "an inner quote or a doubled one": ("qwen3", written("qwen3", running('echo "hi"'), old="\\")),
    "the wrong closing quote": ("qwen3", written("qwen3", LS, old='ls"', new="ls'")),
    "a plain quote for a raw one": ("gemma4_v5", written("gemma4_v5", LS, old=QUOTE, new='"')),
    "no closing quote before another call": ("gemma4_v5", written("gemma4_v5", LS, ("run", {"timeout": 5}), old=QUOTE)),
    "two objects run together": ("qwen3", written("qwen3", ("plan", {"steps": [{"a": 1}] * 2}), old="}, {", new=", ")),
    "a closer in a value's line, and another": ("qwen3_coder", xml(running("ls</parameter>"))),
    "two doubled closers": ("qwen3_coder", xml(HELLO).replace("</parameter>\n", "</parameter>\n" * 2)),
    "no closer before a key that is not listed": ("qwen3_coder", xml(running("ls\n<parameter=cwd>\n/"))),
    "no closer, and no key's opener": ("glm4_7", written("glm4_7", TIMED, old="</arg_value><arg_key>")),
    "carriage returns": ("qwen3_coder", xml(LS).replace("\n", "\r\n")),
    "a damaged call beside a whole one": ("qwen3", written("qwen3", LS, NOW, old='"name"', new="")),
}


@pytest.mark.parametrize(("template", "text"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_reply_with_two_readings_is_not_run(template, text):
    assert read_however_cut(template, thought(template) + text).ended.reason == "end_turn"


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3_coder", "glm4_7", "gemma4_v5", "mistral_medium_3_5", "minimax_m2"]
)
@pytest.mark.parametrize("frame", ["It is `{}` there.", "Thus:\n```\n{}\n```", "Thus:\n~~~\n{}\n~~~\nSo."])
def test_a_call_that_an_answer_shows_as_code_stays_text(template, frame):
    text = frame.format(written(template, LS).replace("\n", ""))
    reply = read_however_cut(template, thought(template) + text)
    assert (reply.text, reply.calls) == (text, [])


@pytest.mark.parametrize(
    ("template", "before", "after"),
    [
        ("qwen3_coder", "Searching for **<tool_call>** now.\n", ""),
        ("qwen3_coder", "An unclosed fence:\n```\nx\n", ""),
        ("qwen3_coder", "```xml\n", "\n```"),
        ("gemma4_v5", "Let me look.", ""),
        ("mistral_medium_3_5", "", "\nThen I will check {x}."),
        ("gptoss", "<|channel|>commentary<|message|>function f() {}<|end|><|start|>assistant", ""),
    ],
)
def test_the_prose_around_a_call_does_not_cancel_it(template, before, after):
    reply = read_however_cut(template, thought(template) + before + written(template, LS) + after)
    assert (calls_of(reply), reply.ended.reason) == ([LS], "tool_use")


@pytest.mark.parametrize("text", ["The **<think>** tag.", "Use `re.sub('^<think>.*', '', s)`.", "用<think>标签。"])
def test_a_mention_of_a_thoughts_mark_starts_and_ends_none(text):
    reply = read_however_cut("qwen3_8", thought("qwen3_8", "It ends at `</think>`.") + text)
    assert (reply.thought, reply.text) == ("It ends at `</think>`.", text)


def test_a_value_without_its_closer_does_not_take_in_the_next_call():
    reply = read_however_cut("qwen3_coder", xml(HELLO, old="</parameter>\n") + "\n" + xml(LS))
    assert (calls_of(reply), reply.ended.reason) == ([HELLO, LS], "tool_use")


def test_a_call_without_its_outer_tags_may_be_followed_by_text():
    bare = xml(LS).removeprefix("<tool_call>\n").removesuffix("</tool_call>")
    reply = read_however_cut("qwen3_coder", bare + "That lists them.")
    assert (calls_of(reply), reply.text, reply.ended.reason) == ([LS], "That lists them.", "tool_use")


def test_a_second_thought_stays_out_of_the_text():
    text = thought("gemma4_v5") + "One moment." + thought("gemma4_v5", "More.") + written("gemma4_v5", LS)
    reply = read_however_cut("gemma4_v5", text)
    assert (reply.text, calls_of(reply), "More." in reply.thought) == ("One moment.", [LS], True)


@pytest.mark.parametrize("template", [template for template, family in FAMILIES.items() if family.thought])
def test_no_mark_of_a_thought_or_an_answer_reaches_the_text(template):
    text = thought(template).removeprefix("<mm:think>") + FAMILIES[template].answer.format("Done.")
    reply = read_however_cut(template, text)
    assert (reply.thought, reply.text, reply.ended.reason) == ("Plan.", "Done.", "end_turn")


def reply_to(template, text, *, cut_off=False, **fields):
    return read(chat_model(template).admit(tools=TOOLS, **fields), thought(template) + text, cut_off=cut_off)


@pytest.mark.parametrize("template", FAMILIES)
def test_a_client_that_allows_one_call_gets_the_first(template):
    assert calls_of(reply_to(template, written(template, LS, NOW))) == [LS, NOW]
    alone = reply_to(template, written(template, LS, NOW), parallel_calls=False)
    assert (len(alone.calls), calls_of(alone), alone.ended.reason) == (1, [LS], "tool_use")


@pytest.mark.parametrize("template", STREAMED)
@pytest.mark.parametrize("sentence", ["Each ends with `{}`.\n", "Write {} there.", 'TAG = "{}"\n'])
def test_a_file_that_mentions_a_tag_arrives_whole(template, sentence):
    tags = dict.fromkeys(it for it in FAMILIES[template].pieces([HELLO]) if isinstance(it, Mark) and len(it) > 4)
    for content in (*map(sentence.format, tags), "".join(map(sentence.format, tags))):
        call = ("write", {"path": "a.md", "content": content})
        reply = reply_to(template, written(template, call))
        assert (calls_of(reply), reply.ended.reason) == ([call], "tool_use")


@pytest.mark.parametrize("template", [template for template in STREAMED if template != "gemma4_v5"])
def test_a_file_that_shows_a_whole_call_arrives_whole_and_is_not_run(template):
    call = ("write", {"path": "a.md", "content": f"For example:\n\n```\n{written(template, LS)}\n```\n\nThat is all."})
    reply = reply_to(template, written(template, call))
    assert (calls_of(reply), reply.ended.reason) == ([call], "tool_use")


@pytest.mark.parametrize("template", FAMILIES)
@pytest.mark.parametrize("answer", ['{"name": "Ada", "arguments": {}}', '{"command": "ls"}', '[{"name": "run"}]'])
def test_an_answer_in_json_stays_text(template, answer):
    reply = reply_to(template, FAMILIES[template].answer.format(answer))
    assert (reply.text, reply.calls, reply.ended.reason) == (answer, [], "end_turn")


@pytest.mark.parametrize("template", [it for it in FAMILIES if FAMILIES[it].thought and it[:3] not in ("gpt", "mus")])
def test_a_call_that_a_thought_considers_is_not_made(template):
    call = written(template, LS).removeprefix("<|close|>response<|sep|>")
    text = thought(template, f"Perhaps\n{call}") + FAMILIES[template].answer.format("No need.")
    reply = read(chat_model(template).admit(tools=TOOLS), text)
    assert (reply.calls, reply.text, call in reply.thought) == ([], "No need.", True)


@pytest.mark.parametrize("template", FAMILIES)
def test_a_call_that_ends_inside_a_value_is_not_completed(template):
    text = written(template, HELLO)
    reply = reply_to(template, text[: text.index("hello") + 3])
    assert (calls_of(reply), reply.ended.reason) == ([], "end_turn")


@pytest.mark.parametrize(("old", "slips"), [("", ()), ("</parameter>\n", ("tag",))])
def test_only_a_mended_call_names_a_slip(old, slips):
    events = read_pieces(admit("qwen3_coder"), [xml(LS, old=old).encode()])
    assert [it for some in events for it in some if isinstance(it, CallEnded)] == [CallEnded(True, slips)]


@pytest.mark.parametrize("template", [template for template in FAMILIES if template not in STREAMED])
@pytest.mark.parametrize("call", [INDENTED, DOTTED, ("write", {"path": "2024", "content": "[1]"})])
def test_what_mlx_lm_reads_is_set_right_by_the_text(template, call):
    assert repr(calls_of(reply_to(template, written(template, call)))) == repr([call])


@pytest.mark.parametrize("template", FAMILIES)
def test_one_damaged_mark_never_gives_other_arguments(template):
    found = list(trials(template, 300))
    assert [it for it in found if it[1] == "wrong"] == []
    assert FAMILIES[template].whole or Counter(it[1] for it in found)["mended"] > len(found) / 3


@pytest.mark.parametrize("template", FAMILIES)
def test_a_jumbled_reply_reads_the_same_however_cut_and_offers_only_whole_calls(template):
    admitted, dice = chat_model(template).admit(tools=TOOLS), random.Random(0)
    for _ in range(100):
        fuzz.check(admitted, fuzz.jumbled(FAMILIES[template], dice), dice)
