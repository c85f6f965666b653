"""`/metrics`, `lungfish status` and the dashboard, on one real server."""

import base64
import json
import re
import shutil
import subprocess
from io import BytesIO

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.browser import browser
from tests.support.cli import complaint, lungfish
from tests.support.scripted import scripted_model
from tests.support.server import Server, wait_until
from tests.support.vision import file_of, picture

KEY = "test-key"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
ANSWER = MARKUP + "".join(f" {number}" for number in range(1000, 1100))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("monitoring") / "home"
    home.mkdir()
    model = scripted_model(f"<think>\nPondering.\n</think>\n\n{ANSWER}")
    (home / "models.toml").write_text(
        f"[models.{json.dumps(MARKUP)}]\npath = '{model}'\n"
        f"[models.vectors]\npath = '{model}'\ntask = 'embedding'\n"
        f"[models.eyes]\npath = '{scripted_model('No picture.', on_image='I see it.')}'\n"
    )
    with Server(MARKUP, home=home, api_key=KEY, gated=True, env={"HF_HOME": str(home / "hf")}) as server:
        yield server


def ask(server, **more):
    body = {"messages": [{"role": "user", "content": "Hello. " * 100}], "max_tokens": 8} | more
    return server.http.post("/v1/chat/completions", json=body)


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_metrics_count_what_happened(server):
    before = metrics(server)
    assert [ask(server).status_code, ask(server).status_code, ask(server, messages=[]).status_code] == [200, 200, 400]
    growth = {key: value - before.get(key, 0) for key, value in metrics(server).items()}
    assert growth["lungfish_first_token_seconds_count", MARKUP] == 2
    assert growth["lungfish_generated_tokens_total",] == 16
    assert growth["lungfish_cache_hit_tokens_total", "ram"] >= 512
    assert sum(value for key, value in growth.items() if key[0] == "lungfish_refusals_total") == 1


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics(server):
    ask(server)
    text = server.http.get("/metrics").content
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert b"lungfish_inter_token_seconds_bucket" in text
    assert result.returncode == 0, result.stderr


def test_status_finds_the_server_of_its_home_and_needs_its_key(server):
    folder = server.home.parent
    shown = lungfish(folder, "status", LUNGFISH_API_KEY=KEY).stdout
    assert f"{server.url} is serving" in shown
    assert re.search(rf"^runner +{server.actor('runner')['pid']} +yes", shown, re.MULTILINE)
    assert "needs its key" in complaint(lungfish(folder, "status"))


@pytest.fixture(scope="module")
def page(server, tmp_path_factory):
    with browser(tmp_path_factory.mktemp("chromium")) as page:
        yield page


def unlock(page, server, **size):
    page.open(server.url, **size)
    if wait_until(lambda: page.texts("#unlock, main")) == page.texts("#unlock"):
        page.type(KEY)
        page.press("Enter")
    page.wait_for("#actors tr")


def test_the_dashboard_asks_for_the_key_until_it_is_right(server, page):
    unlock(page, server)
    page.value("sessionStorage.clear()")
    page.wait_for("#unlock")
    assert not page.texts("main")
    page.type("wrong")
    page.press("Enter")
    wait_until(lambda: page.texts("#key-error") == ["The server refused that key."])
    page.type(KEY)
    page.press("Enter")
    page.wait_for("main")
    assert KEY not in page.value("document.body.textContent")


def test_a_chat_outlives_its_runner_and_the_restart_appears(server, page):
    unlock(page, server)
    page.value("document.getElementById('prompt').focus()")
    page.type(MARKUP)
    with server.gate(reply=200):
        page.press("Enter")
        wait_until(lambda: any(page.texts(".assistant .text")), "the reply to begin")
        server.signal("runner")

    page.wait_for(".assistant[aria-busy=false]")
    assert page.texts(".assistant .error") == []
    assert page.texts(".assistant .text") == [ANSWER]
    assert "Pondering." in page.texts(".assistant details")[0]
    wait_until(lambda: any(re.fullmatch(r"runnerup\d+1", row) for row in page.texts("#actors tr")), "the restart")
    wait_until(lambda: page.texts("#actors-note") == ["1 stream resumed"], "the resumed stream")

    # The same markup was the model's name, the question and the answer.
    assert page.texts(".user") == page.texts("#models b") == [MARKUP]
    assert page.value("document.querySelectorAll('main img, main b, #models img').length") == 0
    assert page.events("Runtime.exceptionThrown") == []
    assert all(sent["request"]["url"].startswith(server.url) for sent in page.events("Network.requestWillBeSent"))


def test_the_dashboard_shows_a_models_drafter_and_acceptance(server, page):
    unlock(page, server)
    status = server.http.get("/status").json()
    status["models"][0] |= {"drafter": MARKUP, "drafted_tokens": 1200, "accepted_tokens": 900, "acceptance": 0.75}
    panels = "new URL('panels.js', document.querySelector('script[type=module]').src)"
    line = "document.querySelector('#models .note').textContent"
    shown = page.value(f"import({panels}).then((it) => (it.show({json.dumps(status)}), {line}))")
    assert shown.endswith(f"drafted by {MARKUP} and prompt lookup · 75% of 1,200 drafted tokens accepted")


def test_the_dashboard_fits_a_phone_follows_the_theme_and_works_by_keyboard(server, page):
    unlock(page, server, width=360, height=740)
    assert page.value("document.documentElement.scrollWidth") == 360

    def background(scheme):
        page.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        return int(re.search(r"\d+", page.value("getComputedStyle(document.documentElement).backgroundColor"))[0])

    assert background("dark") < 50 < 200 < background("light")

    page.value("document.getElementById('theme').focus()")
    reached = set()
    for _ in range(9):
        page.press("Tab")
        reached.add(page.focused())
    assert reached >= {"copy", "Claude Code", "chat-model", "clear", "prompt", "attach", "send"}


def open_chat(page, server, model):
    unlock(page, server)
    choose(page, model)


def choose(page, model):
    select = "document.getElementById('chat-model')"
    page.value(f"{select}.value = {json.dumps(model)}, {select}.dispatchEvent(new Event('change'))")
    page.value("document.getElementById('prompt').focus()")


def wait_for_tray(page, count):
    wait_until(lambda: len(page.texts("#tray canvas")) == count and page.texts("#tray-note") != ["Reading…"], "images")


def send(page, text=""):
    """Returns the reply, with the line under it."""
    earlier = len(page.texts(".assistant"))
    page.type(text)
    page.press("Enter")
    return wait_until(lambda: page.texts(".assistant[aria-busy=false]")[earlier:], "a reply")[0]


def images_sent(page):
    """The data URLs of the last request for a reply."""
    *_, last = (it for it in page.events("Network.requestWillBeSent") if it["request"]["method"] == "POST")
    body = json.loads(page.call("Network.getRequestPostData", requestId=last["requestId"])["postData"])
    parts = [part for turn in body["messages"] if isinstance(turn["content"], list) for part in turn["content"]]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def test_a_pasted_image_is_seen_and_stays_in_the_history_even_of_a_model_that_does_not_see(server, page):
    open_chat(page, server, "eyes")
    assert page.value("[...document.getElementById('chat-model').options].map((it) => it.value)") == [MARKUP, "eyes"]
    page.paste({"image/png": file_of(Image.new("RGB", (30, 20), "red"))})
    wait_for_tray(page, 1)
    assert "I see it." in send(page)
    shown = "[...document.querySelector('.user canvas').getContext('2d').getImageData(5, 5, 1, 1).data]"
    assert (page.value(shown), page.texts("#tray canvas")) == ([255, 0, 0, 255], [])
    assert "I see it." in send(page, "And now?")
    choose(page, MARKUP)
    assert "did not see the images" in send(page, "And you?")
    assert page.events("Runtime.exceptionThrown") == []
    assert not [it for it in page.events("Log.entryAdded") if it["entry"]["source"] == "security"]


def test_images_are_dropped_picked_and_removed_and_a_large_one_is_shrunk(server, page, tmp_path):
    small, large, damaged = (tmp_path / name for name in ("small.gif", "large.png", "<b>damaged.png"))
    picture().save(small)
    Image.new("RGB", (4096, 1100)).save(large, compress_level=0)
    damaged.write_bytes(b"no image")
    open_chat(page, server, "eyes")
    page.drop(large, damaged, small)
    wait_for_tray(page, 2)
    assert page.texts("#tray-error")[0].startswith("Cannot read <b>damaged.png.")
    page.pick("#attach", small)
    wait_for_tray(page, 3)
    page.click("#tray li:nth-child(2) button")
    assert "I see it." in send(page, "Look.")
    shrunk, unchanged = (base64.b64decode(url.partition(",")[2]) for url in images_sent(page))
    assert (Image.open(BytesIO(shrunk)).size, unchanged) == ((3952, 1061), small.read_bytes())


def test_an_image_that_cannot_be_taken_is_explained_and_the_chat_goes_on_without_it(server, page, tmp_path):
    Image.new("1", (70_000, 1)).save(tmp_path / "wide.png")
    open_chat(page, server, MARKUP)
    page.drop(tmp_path / "wide.png")
    wait_for_tray(page, 1)
    page.type("Look.")
    page.press("Enter")
    assert page.texts("#tray-note")[0].startswith(f"{MARKUP} does not see images.")
    assert page.texts(".turn") == []

    choose(page, "eyes")
    assert "70000 by 1 pixels" in send(page)
    page.click("#tray button")
    assert "No picture." in send(page)
    assert (page.texts(".user"), images_sent(page)) == (["Look.", "Look."], [])


def test_text_that_is_copied_with_a_picture_of_it_is_pasted_as_text(server, page):
    open_chat(page, server, "eyes")
    page.paste({"text/plain": b"A cell", "text/html": b"<td>A cell</td>", "image/png": file_of(picture())})
    assert page.value("document.getElementById('prompt').value") == "A cell"
    assert page.texts("#tray li, #tray-note:not(:empty)") == []
