"""What admission makes of images: tokens, notes and refusals."""

import base64
import json
import re
import shutil
import struct
import zlib
from functools import cache
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from structlog.testing import capture_logs
from tokenizers import Tokenizer

from lungfish.api import body_limit
from lungfish.api.anthropic.request import MessagesBody
from lungfish.api.errors import ApiError
from lungfish.api.openai.request import ChatBody
from lungfish.api.responses.request import ResponsesBody
from lungfish.cache.chain import Chain
from lungfish.chat.admitter import Admitter
from lungfish.chat.attachments import MAX_IMAGES
from lungfish.chat.template import load_template
from lungfish.images import pixels, sight
from lungfish.messages.admission import Admit, Count
from lungfish.messages.footprint import Capacity, Footprint, TowerFootprint
from lungfish.settings import ModelSpec, SamplingWishes
from lungfish.tokens import count, unpack
from tests.support.models import tiny_model
from tests.support.scripted import real_template
from tests.support.vision import TEMPLATE, encoded, file_of, picture, vision_model

TOWER = TowerFootprint(weights=1000, scratch=0, per_pixel=1, per_patch=0, per_token=0)
GOOD = encoded(picture())
CUT = base64.b64encode(file_of(picture())[:-200]).decode()
URL = "http://127.0.0.1:9/cat.png"
DIALECTS = ("anthropic", "chat", "responses")


def png(width, height, colours, *chunks):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, colours, 0, 0, 0)
    framed = (struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in (header, *chunks))
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()


def header_only(width, height):
    return png(width, height, 2, b"IDATx")


def with_long_transparency():
    """It decodes, and fails only when it is converted."""
    return png(1, 1, 3, b"PLTEabc", b"tRNS" + b"\x80" * 300, b"IDAT" + zlib.compress(b"\0\0"), b"IEND")


def parts(dialect, *items):
    """A 1-tuple is an image's base64, or its URL."""

    def part(item):
        if isinstance(item, str):
            return {"type": "input_text" if dialect == "responses" else "text", "text": item}
        [data] = item
        if dialect == "anthropic":
            source = {"type": "url", "url": data} if data == URL else {"type": "base64", "data": data}
            return {"type": "image", "source": source}
        url = data if data == URL else f"data:image/png;base64,{data}"
        return (
            {"type": "image_url", "image_url": {"url": url}}
            if dialect == "chat"
            else {"type": "input_image", "image_url": url}
        )

    return [item if isinstance(item, dict) else part(item) for item in items]


def user(dialect, *items):
    return {"role": "user", "content": parts(dialect, *items)}


def result(dialect, *items):
    content = parts(dialect, *items)
    return {
        "anthropic": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]},
        "chat": {"role": "tool", "tool_call_id": "c", "content": content},
        "responses": {"type": "function_call_output", "call_id": "c", "output": content},
    }[dialect]


ANSWER = {"role": "assistant", "content": "Yes."}


def conversation(dialect, messages, **fields):
    kind = {"anthropic": MessagesBody, "chat": ChatBody, "responses": ResponsesBody}[dialect]
    return kind.parse({"messages": messages, "input": messages, "max_tokens": 9} | fields).request().prompt


@cache
def admitter(folder):
    return Admitter(ModelSpec(name="m", path=folder))


def ask(dialect, *messages, folder=None, budget=2**40, context=4096, tower=TOWER, **fields):
    folder = folder or vision_model("qwen3_5")
    footprint = Footprint(weights=0, kv_per_token=0, tower=tower)
    capacity = Capacity(context=context, max_running=1, budget=budget, footprint=footprint)
    prompt, spec = conversation(dialect, list(messages), **fields), ModelSpec(name="m", path=folder)
    rest = {"max_tokens": None, "sampling": SamplingWishes(), "seed": 0, "logprobs": None}
    return admitter(folder).answer(Admit(id="r", model=spec, capacity=capacity, prompt=prompt, **rest))


def shown(answer):
    """The prompt's text, with a # for each image."""
    text = "".join(chr(token) if token < 256 else "#" * (token == 259) for token in unpack(answer.job.prompt))
    assert text.count("#") == len(answer.job.images)
    return text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_images_stand_where_they_were_sent_in_messages_and_in_results(dialect):
    other = encoded(picture(1, (40, 40)), "JPEG")
    messages = [user(dialect, "a", "b", (GOOD,), (other,), "c"), ANSWER, result(dialect, (other,), "d")]
    answer = ask(dialect, *messages)
    assert shown(answer) == "user\na\n\nb##c\nassistant\nYes.\nuser\n#d\nassistant\n"
    assert [image.grid for image in answer.job.images] == [(5, 9), (5, 5), (5, 5)]
    assert answer.job.history_end > answer.job.images_end
    spec = ModelSpec(name="m", path=vision_model("qwen3_5"))
    counted = admitter(spec.path).answer(Count(id="c", model=spec, prompt=conversation(dialect, messages)))
    assert counted.tokens == count(answer.job.prompt)


def test_keys_tell_images_of_one_size_apart_from_their_first_token_and_leave_text_alone():
    red, again, blue = (ask("chat", user("chat", "Look:", (encoded(picture(seed)),))).job for seed in (1, 1, 2))
    assert red.prompt == blue.prompt
    start = red.images[0].start

    def keys(end):
        return [Chain(job.keyed_prompt()).checkpoint(end).key for job in (red, again, blue)]

    assert set(keys(start - 1)) == {Chain(red.prompt).checkpoint(start - 1).key}
    assert keys(start + 1)[0] == keys(start + 1)[1] != keys(start + 1)[2]


def test_text_that_spells_an_images_tokens_stays_text():
    spelled = "<|vision_start|><|image_pad|><|vision_end|>"
    assert f"{spelled}#{spelled}" in shown(ask("chat", user("chat", spelled, (GOOD,), spelled)))


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CUT, "damaged or cut short"),
        ("AAAA", "not a PNG, JPEG, WebP or GIF"),
        (encoded(picture(), "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        ("A", "not valid base64"),
        (with_long_transparency(), "damaged"),
        (URL, "fetches nothing"),
        (header_only(9000, 9000), "9000 by 9000 pixels"),
        (header_only(1, 70_000), "1 by 70000 pixels"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_refused_only_in_the_newest_user_message(dialect, data, cause):
    bad = user(dialect, (GOOD,), (data,), "x")
    refusal = ask(dialect, user(dialect, "Hi"), ANSWER, bad).refusal
    assert refusal.field == f"{'input' if dialect == 'responses' else 'messages'}.2.content.1"
    assert cause in refusal.message
    for messages in (
        [bad, ANSWER, user(dialect, "And?")],
        [user(dialect, "Hi"), result(dialect, (GOOD,), (data,), "x")],
    ):
        before, _, after = shown(ask(dialect, *messages)).partition("#\n\n[An image was left out here: ")
        assert cause in after.partition(".]\n\nx")[0], before


def test_images_past_the_count_are_the_oldest():
    many = [(encoded(picture(0, (8, 8))),)] * MAX_IMAGES
    assert "only the last 1000" in ask("chat", user("chat", (GOOD,), *many)).refusal.message
    text = shown(ask("chat", user("chat", (GOOD,)), ANSWER, user("chat", *many), context=10_000))
    assert f"are read.]\nassistant\nYes.\nuser\n{'#' * MAX_IMAGES}" in text


def test_images_that_cannot_fit_the_context_are_refused_before_any_is_decoded():
    refusal = ask("chat", user("chat", *[(header_only(4000, 4000),)] * 3), context=1000).refusal
    assert (refusal.kind, refusal.tokens) == ("too_long", 3 * (400 + 2) + 19)


@pytest.mark.parametrize(("limit", "cause"), [({"budget": 20_000}, "no room for it"), ({"context": 400}, "would fill")])
def test_an_image_that_is_too_much_for_the_server_costs_no_other_its_place(limit, cause):
    large = (encoded(picture(1, (160, 160))),)
    text = shown(ask("chat", user("chat", (GOOD,)), ANSWER, user("chat", large, (GOOD,)), **limit))
    assert cause in text.split("#")[1]
    assert text.count("#") == 2


def test_what_a_template_writes_around_an_image_stays_around_it(tmp_path):
    folder = shutil.copytree(vision_model("qwen3_5"), tmp_path / "m")
    (folder / "chat_template.jinja").write_text(
        TEMPLATE.replace("IMAGE", "\\n<|vision_start|><|image_pad|><|vision_end|>\\n\\n")
    )
    assert "a\n#\n\nb" in shown(ask("chat", user("chat", "a", (GOOD,), "b"), folder=folder))


def without_tower(folder):
    from safetensors.numpy import load_file, save_file

    shutil.copytree(vision_model("qwen3_5"), folder)
    weights = load_file(folder / "model.safetensors")
    save_file({name: it for name, it in weights.items() if "vision" not in name}, folder / "model.safetensors")
    return {"folder": folder}


@pytest.mark.parametrize(
    ("setup", "cause", "advice"),
    [
        (lambda folder: {"folder": shutil.copytree(tiny_model(), folder)}, "reads text only", "Choose a model that"),
        (without_tower, "have no vision tower", "Download"),
        (None, "installed without support for images", "pip install 'lungfish[vlm]'"),
        (lambda _: {"budget": 2000}, "has no room for it", "--memory-budget"),
        (lambda _: {"tower": None}, "could not be loaded", "log"),
    ],
    ids=["text model", "text weights", "no extra", "no memory", "failed tower"],
)
def test_a_model_that_cannot_see_refuses_only_a_lone_question(tmp_path, monkeypatch, setup, cause, advice):
    if not setup:
        monkeypatch.setattr(sight, "find_spec", lambda _: None)
    # A folder of its own, since each model logs a cause once.
    options = {"folder": shutil.copytree(vision_model("qwen3_5"), tmp_path / "own")}
    options |= setup(tmp_path / "m") if setup else {}
    for dialect in DIALECTS:
        question = user(dialect, "Shot:", (GOOD,))
        with capture_logs() as logged:
            refusal = ask(dialect, {"role": "system", "content": "Be brief."}, question, **options).refusal
        assert (refusal.field.endswith(".1.content.1"), cause in refusal.message, advice in refusal.message) == (
            True,
        ) * 3
        assert [advice in line["advice"] for line in logged] == [True] * (dialect == DIALECTS[0])
        tool = {"name": "f"} | ({"type": "function", "function": {"name": "f"}} if dialect != "anthropic" else {})
        for answer in (
            ask(dialect, question, tools=[tool], **options),
            ask(dialect, user(dialect, "Hi"), ANSWER, question, **options),
            ask(dialect, user(dialect, "Hi"), result(dialect, "Shot:", (GOOD,)), **options),
        ):
            assert cause in shown(answer).partition("Shot:\n\n[An image was left out here: ")[2]


@pytest.mark.parametrize("folder", [tiny_model, lambda: vision_model("qwen3_5")], ids=["blind", "seeing"])
def test_no_other_attachment_ends_a_conversation_either(folder):
    pdf = user("anthropic", {"type": "document", "source": {"type": "base64", "data": "AAAA"}})
    assert "'document'" in ask("anthropic", pdf, folder=folder()).refusal.message
    drawn = {"role": "assistant", "content": parts("anthropic", (GOOD,))}
    text = shown(ask("anthropic", pdf, drawn, user("anthropic", {"type": "audio"}), folder=folder()))
    assert [it in text for it in ("'document' was left out", "An image was left out", "'audio' was left out")] == [
        True
    ] * 3


def test_base64_as_people_send_it_is_the_same_image():
    file = file_of(picture()) + b"\xfb\xff" * 2
    clean = base64.b64encode(file).decode()
    urls = [clean, f" DATA:image/jpg;name=a.png;base64,{clean}\n", clean.rstrip("=")]
    urls += [base64.urlsafe_b64encode(file).decode(), base64.encodebytes(file).decode().replace("\n", "\r\n")]
    jobs = [ask("chat", user("chat", {"type": "image_url", "image_url": url})).job for url in urls]
    assert {job.images[0].file for job in jobs} == {file}


def turned(orientation, format):
    stored = {6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270, 3: Image.Transpose.ROTATE_180}
    stored |= {2: Image.Transpose.FLIP_LEFT_RIGHT, 4: Image.Transpose.FLIP_TOP_BOTTOM}
    stored |= {5: Image.Transpose.TRANSPOSE, 7: Image.Transpose.TRANSVERSE}
    exif = Image.Exif()
    exif[0x0112] = orientation
    return file_of(picture().transpose(stored[orientation]), format, exif=exif, quality=98)


def on_black_glass():
    """Its right half is transparent, and black underneath."""
    rgba = np.array(picture().convert("RGBA"))
    rgba[:, 36:] = 0
    return Image.fromarray(rgba)


HALF_WHITE = picture()
HALF_WHITE.paste("white", (36, 0, 72, 40))
GREY = picture().convert("L")
HISTORY = PngImagePlugin.PngInfo()
HISTORY.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
PHOTOS = {
    **{f"orientation {it}": (turned(it, "JPEG"), picture()) for it in range(2, 9)},
    **{f"turned {it}": (turned(6, it), picture()) for it in ("PNG", "WEBP")},
    "damaged EXIF": (file_of(picture(), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff"), picture()),
    **{f"transparent {it}": (file_of(on_black_glass(), it, lossless=True), HALF_WHITE) for it in ("PNG", "WEBP")},
    "transparent GIF": (file_of(on_black_glass(), "GIF"), HALF_WHITE),
    "animated": (file_of(picture(), "GIF", save_all=True, append_images=[picture(1)]), picture()),
    "from a phone": (file_of(picture(), "MPO", save_all=True, append_images=[picture(1)]), picture()),
    "much metadata": (file_of(picture(), pnginfo=HISTORY), picture()),
    "grey": (file_of(GREY, "JPEG"), GREY),
    "16 bits": (file_of(Image.fromarray(np.array(GREY).astype(np.uint16) * 257)), GREY),
    "CMYK": (file_of(picture().convert("CMYK"), "JPEG"), picture()),
}


@pytest.mark.parametrize("name", PHOTOS)
def test_a_photo_is_seen_as_a_viewer_shows_it_also_when_it_is_shrunk(name):
    file, expected = PHOTOS[name]
    assert pixels.upright_size(file) == expected.size
    for seen in (file, pixels.shrunk(file, expected.size, "bicubic")):
        difference = np.array(pixels.scaled(seen, expected.size, "bicubic"), int) - np.array(expected.convert("RGB"))
        assert np.abs(difference).mean() < 6


def test_a_photo_of_48_megapixels_is_shrunk_once(monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = user("chat", (encoded(Image.new("L", (8000, 6000), 90), "JPEG", exif=exif),))
    [image] = ask("chat", photo).job.images
    assert image.size == Image.open(BytesIO(image.file)).size == (136, 184)
    monkeypatch.delattr(pixels, "shrunk")
    assert ask("chat", photo).job.images == (image,)


@pytest.mark.parametrize("file", ["preprocessor_config.json", "config.json"])
@pytest.mark.parametrize("spoil", [lambda text: "[]", lambda text: text.replace('size": ', 'size": 0, "was": ')])
def test_files_that_make_no_sense_leave_a_model_blind(tmp_path, file, spoil):
    folder = shutil.copytree(vision_model("qwen3_5"), tmp_path / "m")
    assert sight.sees(folder)
    (folder / file).write_text(spoil(json.dumps(json.loads((folder / file).read_text()))))
    assert not sight.sees(folder)


@pytest.mark.parametrize(
    ("kind", "template", "image"),
    [
        ("qwen3_5", "qwen3_5_think", "<|vision_start|><|image_pad|><|vision_end|>"),
        ("gemma4", "gemma4", "<|image|>"),
        ("idefics3", "smolvlm", "<image>"),
    ],
)
def test_a_real_template_renders_an_image_as_it_would_itself_and_shows_one_in_a_result(tmp_path, kind, template, image):
    folder = shutil.copytree(vision_model(kind), tmp_path / "m")
    (folder / "chat_template.jinja").write_text(real_template(template))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for items in ([(GOOD,), " What? "], ["Look: ", (GOOD,), " and ", (GOOD,)]):
        content = [{"type": "text", "text": it} if isinstance(it, str) else {"type": "image"} for it in items]
        pieces = load_template(folder).render([{"role": "user", "content": content}], [], {}).split(image)
        job = ask("chat", user("chat", *items), folder=folder).job
        text = tokenizer.decode(unpack(job.prompt), skip_special_tokens=False)
        assert re.fullmatch(r"(?:<[^<>]+>\n*)+?".join(map(re.escape, pieces)), text)
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]}
    tools = [{"function": {"name": "f"}}]
    job = ask("chat", user("chat", "Go"), call, result("chat", "Shot:", (GOOD,)), folder=folder, tools=tools).job
    assert tokenizer.decode(unpack(job.prompt)[: job.images[0].start]).endswith("Shot:")


def test_a_long_body_loses_its_oldest_images_and_the_same_ones_for_several_turns(monkeypatch):
    monkeypatch.setattr(body_limit, "MAX_BYTES", 16 * len(GOOD))
    monkeypatch.setattr(body_limit, "_STEP", 4 * len(GOOD))
    quoted = user("chat", '{"url": "data:image/png;base64,AAAA"}')

    def left_out(count):
        body = json.dumps([quoted, *[user("chat", (GOOD,)), ANSWER] * count, user("chat", (GOOD,))]).encode()
        text = shown(ask("chat", *json.loads(body_limit.within_limit(body))))
        assert "base64,AAAA" in text
        assert "larger than" not in text.partition("#")[2]
        return text.count("larger than 32")

    assert [left_out(count) for count in range(14, 21)] == [0, 4, 4, 4, 4, 8, 8]
    with pytest.raises(ApiError, match="larger than"):
        body_limit.within_limit(json.dumps([user("chat", (GOOD,), "x" * 16 * len(GOOD))]).encode())
