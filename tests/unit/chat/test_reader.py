import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lungfish.chat.events import CallArguments, Ended, Text
from lungfish.messages.conversation import TextPrompt, Tool
from tests.support.chat import ARGUMENTS, CALLS, STREAMED, THOUGHT, THOUGHTS, WRITE, chat_model, read, read_pieces


def with_tools(template, *tools, **fields):
    return chat_model(template).admit(tools=tools or [WRITE], **fields)


def plain():
    return chat_model("qwen3").ask(TextPrompt(text="x"))


def xml_call(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


@pytest.mark.parametrize("template", CALLS)
def test_a_thought_and_a_call_come_apart_with_the_schemas_types(template):
    reply = read(with_tools(template), THOUGHTS[template] + CALLS[template])
    assert (reply.thought, reply.text) == (THOUGHT if THOUGHTS[template] else "", "")
    assert [(call.name, json.loads(call.json), call.complete) for call in reply.calls] == [("write", ARGUMENTS, True)]
    assert reply.ended == Ended("tool_use")


@pytest.mark.parametrize("template", CALLS)
@settings(max_examples=60)
@given(data=st.data())
def test_every_way_of_cutting_a_reply_reads_the_same_however_damaged(template, data):
    words = re.findall(r"<[^<>]*>|\w+|[\s\S]", THOUGHTS[template] + CALLS[template] * 2 + " Done.")
    places = st.integers(0, len(words) - 1)
    for place, word in data.draw(st.lists(st.tuples(places, st.sampled_from(["", "<", "\n", *words])), max_size=3)):
        words[place] = word
    text = "".join(words[: data.draw(st.just(None) | places)]) + "."
    options = {"cut_off": data.draw(st.booleans()), "stop": data.draw(st.sampled_from([(), ("one", "Do\n")]))}
    admitted = with_tools(template)
    whole = read(admitted, text, cuts=[], **options)
    assert read(admitted, text, **options) == whole
    assert read(admitted, text, cuts=data.draw(st.sets(st.integers(0, len(text)))), **options) == whole
    assert all(call.complete == is_object(call.json) for call in whole.calls)


@pytest.mark.parametrize("template", CALLS)
def test_a_call_cut_off_anywhere_is_neither_complete_nor_lost(template):
    admitted, call = with_tools(template), CALLS[template]
    for length in range(call.index("content"), len(call)):
        reply = read(admitted, THOUGHTS[template] + call[:length], cuts=[], cut_off=True)
        assert reply.ended == Ended("length")
        assert [call.complete for call in reply.calls] == [False] or (not reply.calls and "w" in reply.text)


@pytest.mark.parametrize("template", STREAMED)
def test_a_long_argument_streams_as_it_is_written(template):
    before, after = (THOUGHTS[template] + CALLS[template]).split("say")
    events = read_pieces(with_tools(template), [before.encode() + b"say ", *[b"word "] * 50, after.encode()])
    assert events[1:51] == [[CallArguments("word ")]] * 50


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder", "gemma4_v5"])
def test_text_and_parallel_calls_keep_their_order_and_lose_only_the_templates_space(template):
    text = f"Two files.\n\n{CALLS[template]}\n{CALLS[template]}\n"
    reply = read(with_tools(template), text)
    assert (reply.text, [call.complete for call in reply.calls]) == ("Two files.", [True, True])
    alone = read(with_tools(template, parallel_calls=False), text)
    assert (len(alone.calls), alone.ended) == (1, Ended("tool_use"))


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, " 007 ", " 007 "),
        ({"type": "string"}, "2024-01-02", "2024-01-02"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "", ""),
        (
            {"type": "string"},
            "a\n</parameter>\nb</tool_call></parameter>",
            "a\n</parameter>\nb</tool_call></parameter>",
        ),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "object"}, "{'it\\'s': [None, \"x\"]}", {"it's": [None, "x"]}),
        ({}, "[1]", [1]),
    ],
)
def test_a_value_between_tags_takes_the_type_of_its_schema(schema, written, value):
    tool = Tool(name="f", parameters={"properties": {"v": schema}, "$defs": {"text": {"type": "string"}}})
    [call] = read(with_tools("qwen3_coder", tool), xml_call(v=written)).calls
    assert repr(json.loads(call.json)) == repr({"v": value})


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "write", "arguments": {"path": 7, "lines": "2", "content": "a\nb"}}',
        '{"arguments": {"path": "7", "lines": 2, "content": "a\\nb"}, "name": "write"}',
        json.dumps({"name": "write", "arguments": json.dumps({"path": "7", "lines": 2, "content": "a\nb"})}),
    ],
)
@pytest.mark.parametrize("close", ["</tool_call>", ""])
def test_json_calls_are_read_as_models_really_write_them(body, close):
    [call] = read(with_tools("qwen3"), f"<tool_call>{body}{close}").calls
    assert (json.loads(call.json), call.complete) == ({"path": "7", "lines": 2, "content": "a\nb"}, True)


def test_a_function_tag_without_its_outer_tag_is_a_call_only_if_it_names_a_tool():
    admitted = with_tools("qwen3_coder")
    assert read(admitted, CALLS["qwen3_coder"].removeprefix("<tool_call>")).calls[0].complete
    assert read(admitted, "Write <function=name> first.").text == "Write <function=name> first."


def test_what_never_becomes_a_call_is_text():
    text = "See <tool_call>{not json}</tool_call> and <tool_call> too. "
    reply = read(with_tools("qwen3"), text)
    assert (reply.text, reply.calls, reply.ended) == (text, [], Ended("end_turn"))
    assert read(with_tools("llama3_1"), '{"name": "Ada"}').text == '{"name": "Ada"}'
    assert read(with_tools("qwen3", tool_choice="none"), CALLS["qwen3"]).text == CALLS["qwen3"]


@pytest.mark.parametrize("arguments", ['{"lines": oops, "more": 1}', "{" + '"a": {' * 5000 + '"more"'])
def test_a_malformed_call_ends_incomplete_and_its_rest_is_text(arguments):
    reply = read(with_tools("qwen3"), f'<tool_call>{{"name": "write", "arguments": {arguments}}}</tool_call>', cuts=[])
    assert ([call.complete for call in reply.calls], reply.ended) == ([False], Ended("end_turn"))
    assert '"more"' in reply.text


def test_markers_inside_structured_output_are_text():
    answer = '{"a": "<think><tool_call>"}'
    assert read(with_tools("qwen3", output_schema={"type": "object"}), answer).text == answer


def test_gpt_oss_channels_become_thought_and_text():
    reply = read(chat_model("gptoss").admit(), THOUGHTS["gptoss"] + "<|channel|>final<|message|>Hello.")
    assert (reply.thought, reply.text) == (THOUGHT, "Hello.")
    native = "<|channel|>commentary to=functions.write <|constrain|>json<|message|>{}"
    assert [(call.name, call.json) for call in read(with_tools("gptoss"), native).calls] == [("write", "{}")]


def test_a_header_that_is_cut_off_and_names_no_known_tool_is_text():
    reply = read(with_tools("gptoss"), " to=functions.gone<|channel|>commentary<|message|>", cut_off=True)
    assert (reply.calls, "to=functions.gone" in reply.text) == ([], True)


@given(st.lists(st.binary(min_size=1, max_size=3), min_size=1), st.booleans())
def test_plain_text_is_always_whole_utf8_and_loses_nothing(pieces, cut_off):
    events = [event for events in read_pieces(plain(), pieces, cut_off=cut_off) for event in events]
    assert "".join(event.text for event in events[:-1]) == b"".join(pieces).decode(errors="replace")
    assert events[-1] == Ended("length" if cut_off else "end_turn")


@given(
    st.text("abc", min_size=1), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), st.sets(st.integers(0, 9))
)
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops, cuts):
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    stop = None if end is None else max(filter(text[:end].endswith, stops), key=len)
    reply = read(plain(), text, stop=stops, cuts={cut for cut in cuts if cut < len(text)})
    assert reply.text == text[:end].removesuffix(stop or "")
    assert reply.ended == (Ended("stop_string", stop) if stop else Ended("end_turn"))


def test_only_what_may_be_a_stop_string_is_held_back():
    assert read_pieces(plain(), [b"a E", b"N", b"!"], stop=["END"])[:3] == [[Text("a ")], [], [Text("EN!")]]


def test_stop_strings_leave_thoughts_and_calls_alone():
    reply = read(with_tools("qwen3"), THOUGHTS["qwen3"] + CALLS["qwen3"], stop=["write"])
    assert (reply.thought, reply.ended) == (THOUGHT, Ended("tool_use"))


@pytest.mark.parametrize("template", ["qwen3_8", "glm4_7"])
def test_calls_that_end_a_turn_count_though_the_thought_was_never_closed(template):
    reply = read(with_tools(template), f"{THOUGHT}\n\n{CALLS[template]}\n{CALLS[template]}\n")
    assert (reply.thought, reply.text, reply.ended) == (THOUGHT, "", Ended("tool_use"))
    assert [json.loads(call.json) for call in reply.calls] == [ARGUMENTS] * 2


@pytest.mark.parametrize(
    ("rest", "cut_off"), [("\n</think>", True), ("\n</think>\n\nNo.", False), (" would do.", False), ("", True)]
)
def test_a_call_that_is_only_thought_about_stays_in_the_thought(rest, cut_off):
    written = f"Perhaps\n{CALLS['qwen3_8']}{rest}"
    reply = read(with_tools("qwen3_8"), written, cut_off=cut_off)
    assert (reply.thought, reply.calls) == (written.partition("\n</think>")[0], [])
