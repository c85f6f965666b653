"""How each family writes its calls, piece by piece, and a small template for a family that trl has none for."""

import json
from collections.abc import Callable
from dataclasses import dataclass


class Mark(str):
    """A piece of the syntax: a tag, a quote, a bracket or a separator."""


class InValue(Mark):
    """One of the JSON between two tags."""


def marks(*texts):
    return [Mark(text) if text.strip() and not text.isalnum() else text for text in texts]


def joined(groups, separator):
    return [piece for place, group in enumerate(groups) for piece in [*(separator if place else []), *group]]


def as_json(value, *, python=False):
    match value:
        case str():
            return [Mark('"'), json.dumps(value, ensure_ascii=False)[1:-1], Mark('"')]
        case list():
            return [Mark("["), *joined(map(as_json, value), marks(",", " ")), Mark("]")]
        case dict():
            pairs = ([*as_json(key), *marks(":", " "), *as_json(item)] for key, item in value.items())
            return [Mark("{"), *joined(pairs, marks(",", " ")), Mark("}")]
    return [repr(value) if python else json.dumps(value)]


def as_gemma(value):
    match value:
        case str():
            return [Mark('<|"|>'), value, Mark('<|"|>')]
        case list():
            return [Mark("["), *joined(map(as_gemma, value), marks(",")), Mark("]")]
        case dict():
            return [Mark("{"), *joined(([k, Mark(":"), *as_gemma(v)] for k, v in value.items()), marks(",")), Mark("}")]
    return [json.dumps(value)]


def raw(value):
    return [value] if isinstance(value, str) else [InValue(it) if isinstance(it, Mark) else it for it in as_json(value)]


def each(call, between=""):
    return lambda calls: joined((call(*it) for it in calls), marks(between))


def section(open, close, call, between="", gap=""):
    return lambda calls: [Mark(open), gap, *each(call, between)(calls), gap, Mark(close)]


def tagged(head, argument, closer, call_close, pad="", gap=""):
    """`head` and `argument` are formats, in which {} is a name. The second {} of an argument's is its value's type."""

    def tag(form, name, kind=""):
        before, after = form.split("{}", 1)
        return [Mark(before), name, Mark(after.replace("{}", kind))]

    def call(name, arguments):
        pieces = [*tag(head, name), gap]
        for key, value in arguments.items():
            kind = _KINDS[type(value)] if "type=" in argument else json.dumps(isinstance(value, str))
            pieces += [*tag(argument, key, kind), pad, *raw(value), pad, Mark(closer), gap]
        return [*pieces, Mark(call_close)]

    return call


_KINDS = {str: "string", int: "number", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def invoke(prefix, attribute=""):
    forms = (f'<{prefix}invoke name="{{}}">', f'<{prefix}parameter name="{{}}"{attribute}>')
    return tagged(*forms, f"</{prefix}parameter>", f"</{prefix}invoke>", gap="\n")


def wrapped(open, close, body, gap=""):
    return lambda *call: [Mark(open), gap, *body(*call), gap, Mark(close)]


def envelope(key, **more):
    return lambda name, arguments: as_json({"name": name, key: arguments} | more)


def named(before, after, end=()):
    return lambda name, arguments: [*marks(*before), name, *marks(*after), *as_json(arguments), *marks(*end)]


def glm(prefix="", gap=""):
    def call(name, arguments):
        pieces = [Mark(f"<{prefix}tool_call>"), name, gap]
        for key, value in arguments.items():
            pieces += [Mark(f"<{prefix}arg_key>"), key, *marks(f"</{prefix}arg_key>", gap, f"<{prefix}arg_value>")]
            pieces += [*raw(value), Mark(f"</{prefix}arg_value>"), gap]
        return [*pieces, Mark(f"</{prefix}tool_call>")]

    return call


def python_call(name, arguments):
    pairs = ([key, Mark("="), *as_json(value, python=True)] for key, value in arguments.items())
    return [name, Mark("("), *joined(pairs, marks(",", " ")), Mark(")")]


def listed(open, close, call):
    return lambda calls: [*marks(open, "["), *joined((call(*it) for it in calls), marks(",", " ")), *marks("]", close)]


M3 = "]<]minimax[>["


def m3_tags(value):
    if not isinstance(value, dict | list):
        return raw(value)
    pairs = value.items() if isinstance(value, dict) else [("item", it) for it in value]
    return [it for key, item in pairs for it in (Mark(f"{M3}<{key}>"), *m3_tags(item), Mark(f"{M3}</{key}>"))]


def m3_call(name, arguments):
    return [Mark(f'{M3}<invoke name="'), name, Mark('">'), *m3_tags(arguments), Mark(f"{M3}</invoke>")]


def harmony(name, arguments):
    return [" to=functions.", name, Mark("<|channel|>"), "commentary json", Mark("<|message|>"), *as_json(arguments)]


def muse(name, arguments):
    body = section("<atem:function_calls>", "</atem:function_calls>", invoke("atem:"), gap="\n")
    return [" to=", name, Mark("<|message|>"), *body([(name, arguments)])]


def deepseek(words):
    return f"<|{words}|>".replace("|", BAR).replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


BAR = "\N{FULLWIDTH VERTICAL LINE}"
DSML = f"{BAR}DSML{BAR}"
_BEGIN, _SEP, _END, _OPEN, _CLOSE = map(
    deepseek, ("tool call begin", "tool sep", "tool call end", "tool calls begin", "tool calls end")
)
_QWEN = tagged("<function={}>", "<parameter={}>", "</parameter>", "</function>", pad="\n", gap="\n")
_KIMI = tagged(
    '<|open|>call tool="{}" index="1"<|sep|>',
    '<|open|>argument key="{}" type="{}"<|sep|>',
    "<|close|>argument<|sep|>",
    "<|close|>call<|sep|>",
)


@dataclass(frozen=True)
class Family:
    pieces: Callable
    thought: str = ""  # How a reply begins, in which {} is the thought.
    answer: str = "{}"  # And how it goes on, unless it calls.
    prompt: str | None = None  # For a template of our own: how it ends.
    whole: bool = False  # mlx-lm reads its calls.

    def write(self, *calls):
        return "".join(self.pieces(calls))

    def template(self):
        """Enough to be recognised by, for calls with one string."""
        call = self.write(("@name", {"@key": "@value"})).replace("@name", "{{ call.function.name }}")
        call = call.replace("@key", "{{ key }}").replace("@value", "{{ value }}")
        return (
            f"{{# {self.thought} #}}{{{{ tools | tojson }}}}{{% for message in messages %}}"
            "\n{{ message.role }}: {{ message.content }}{% for call in message.tool_calls %}"
            f"{{% for key, value in call.function.arguments.items() %}}{call}{{% endfor %}}{{% endfor %}}{{% endfor %}}"
            f"\nassistant: {self.prompt}"
        )


_HERMES = each(wrapped("<tool_call>", "</tool_call>", envelope("arguments"), "\n"), "\n")
_QWEN_XML = each(wrapped("<tool_call>", "</tool_call>", _QWEN, "\n"), "\n")
_FLAG = ' string="{}"'
# By the name of a template in trl, or of one that `Family.template` makes.
FAMILIES = {
    "qwen3": Family(_HERMES, "<think>\n{}\n</think>\n\n"),
    "smollm2": Family(_HERMES),
    "qwen3_8": Family(_QWEN_XML, "{}\n</think>\n\n"),
    "qwen3_coder": Family(_QWEN_XML),
    "glm4_7": Family(each(glm()), "{}</think>"),
    "glm4moe": Family(each(glm(gap="\n"), "\n"), "\n<think>{}</think>\n"),
    "gemma4_v5": Family(
        each(
            lambda name, arguments: [*marks("<|tool_call>", "call:"), name, *as_gemma(arguments), Mark("<tool_call|>")]
        ),
        "<|channel>thought\n{}\n<channel|>",
    ),
    "gptoss": Family(
        each(harmony, "<|end|><|start|>assistant"),
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
    ),
    "llama3_1": Family(each(envelope("parameters"), "\n")),
    "mistral_medium_3_5": Family(each(named(["[TOOL_CALLS]"], ["[ARGS]"])), "[THINK]{}[/THINK]"),
    "mistral_ids": Family(each(named(["[TOOL_CALLS]"], ["[CALL_ID]", "a1b2c3d4e", "[ARGS]"])), prompt=""),
    "mistral_list": Family(listed("[TOOL_CALLS]", "", envelope("arguments", id="a1b2c3d4e")), prompt=""),
    "deepseekv3": Family(
        section(_OPEN, _CLOSE, named([_BEGIN, "function", _SEP], ["\n", "```json", "\n"], ["\n", "```", _END]), "\n"),
        "{}\n</think>\n\n",
    ),
    "deepseekv3_v6": Family(section(_OPEN, _CLOSE, named([_BEGIN], [_SEP], [_END]))),
    "deepseekv4": Family(
        section(f"<{DSML}tool_calls>", f"</{DSML}tool_calls>", invoke(DSML, _FLAG), "\n", "\n"),
        "{}</think>\n\n",
        prompt="<think>",
    ),
    "deepseekv4_1_flash": Family(
        section(f"<{DSML} calls>", f"</{DSML} calls>", invoke(f"{DSML} ", _FLAG), "\n", "\n"), "{}</think>\n\n"
    ),
    "minimax_m2": Family(
        section("<minimax:tool_call>", "</minimax:tool_call>", invoke(""), "\n", "\n"),
        "{}\n</think>\n\n",
        prompt="<think>\n",
    ),
    "minimax_m3": Family(
        section(f"{M3}<tool_call>", f"{M3}</tool_call>", m3_call, "\n", "\n"),
        "<mm:think>{}</mm:think>",
        prompt="{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode, '') }}",
    ),
    "kimi_k2": Family(
        section(
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
            named(
                ["<|tool_call_begin|>", "functions."], [":", "0", "<|tool_call_argument_begin|>"], ["<|tool_call_end|>"]
            ),
        ),
        prompt="",
    ),
    "kimi_k3": Family(
        lambda calls: [
            Mark("<|close|>response<|sep|>"),
            *section("<|open|>tools<|sep|>", "<|close|>tools<|sep|>", _KIMI)(calls),
        ],
        "{}<|close|>think<|sep|><|open|>response<|sep|>",
        "{}<|close|>response<|sep|><|close|>message<|sep|>",
        prompt="<|open|>think<|sep|>",
    ),
    "lfm2_2_5": Family(listed("<|tool_call_start|>", "<|tool_call_end|>", python_call)),
    "muse_glimmer": Family(
        each(muse, "<|eom|><|start|>assistant"),
        " to=self<|message|>{}<|eom|><|start|>assistant",
        " to=user<|message|>{}",
    ),
    "longcat": Family(each(glm("longcat_", "\n"), "\n"), prompt="", whole=True),
    "minicpm5": Family(
        each(tagged('<function name="{}">', '<param name="{}">', "</param>", "</function>"), "\n"),
        prompt="",
        whole=True,
    ),
}
