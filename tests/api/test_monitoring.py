"""`/metrics`, `lungfish status` and the dashboard, on one real server."""

import base64
import itertools
import json
import re
import shlex
import shutil
import subprocess
from io import BytesIO

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.browser import browser
from tests.support.cli import complaint, lungfish
from tests.support.models import tiny_model
from tests.support.scripted import scripted_model
from tests.support.server import PATIENCE, Server, wait_until
from tests.support.streams import replied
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


def test_the_dashboard_asks_for_the_key_until_it_is_right_and_that_counts_as_no_refusal(server, page):
    refusals = server.status()["refusals"]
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
    assert (page.focused(), server.status()["refusals"]) == ("prompt", refusals)


def test_a_key_that_is_given_while_the_server_is_out_of_reach_is_tried_once_it_is_back(server, page):
    unlock(page, server)
    page.value("sessionStorage.setItem('lungfish-key', 'outdated')")
    page.wait_for("#key-error:not(:empty)")
    page.call("Network.setBlockedURLs", urls=["*"])
    try:
        for key in ("wrong", KEY):
            page.value("document.getElementById('key').select()")
            page.type(key)
            page.press("Enter")
            wait_until(lambda: page.texts("#state") == ["No answer"], "the key to be tried")
            assert page.texts("#key-error:not(:empty)") == []
    finally:
        page.call("Network.setBlockedURLs", urls=[])
    page.wait_for("main")


def test_unlocking_on_a_phone_stays_at_the_top(server, page):
    unlock(page, server)
    page.value("sessionStorage.clear()")
    unlock(page, server, width=360, height=740)
    assert (page.value("scrollY"), page.focused() == "prompt") == (0, False)


def test_a_chat_outlives_its_runner_and_the_restart_appears(server, page):
    unlock(page, server)
    page.value("document.getElementById('prompt').focus()")
    page.type(MARKUP)
    with server.gate(reply=50):  # Past its thought, and a third of the way to its end.
        page.press("Enter")
        wait_until(lambda: any(page.texts(".assistant .text")), "the reply to begin")
        server.signal("runner")

    page.wait_for(".assistant[aria-busy=false]")
    assert page.texts(".assistant .error") == []
    assert page.texts(".assistant .text") == [ANSWER]
    assert "Pondering." in page.texts(".assistant details")[0]
    wait_until(
        lambda: any(re.fullmatch(rf"runner{re.escape(MARKUP)}up\d+1", row) for row in page.texts("#actors tr")),
        "the restart",
    )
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


def test_every_pill_has_the_contrast_that_small_text_needs(server, page):
    def luminance(colour):
        linear = [it / 12.92 if it <= 0.04045 else ((it + 0.055) / 1.055) ** 2.4 for it in (c / 255 for c in colour)]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    unlock(page, server)
    tones = "", "good", "busy", "warn", "bad"
    for theme, ground, tone in itertools.product(("light", "dark"), ("html", ".card"), tones):
        background, text = page.value(f"""{{
            document.documentElement.dataset.theme = "{theme}";
            const ground = document.querySelector("{ground}"), pill = document.createElement("span");
            ground.append(Object.assign(pill, {{ className: "pill {tone}" }}));
            const canvas = new OffscreenCanvas(1, 1).getContext("2d");
            const [under, over] = [ground, pill].map((node) => getComputedStyle(node));
            [under.backgroundColor, over.backgroundColor, over.color].map((fillStyle) => {{
                Object.assign(canvas, {{ fillStyle }}).fillRect(0, 0, 1, 1);
                return [...canvas.getImageData(0, 0, 1, 1).data];
            }}).slice(1);
        }}""")
        darker, lighter = sorted(map(luminance, (background, text)))
        assert lighter / darker >= 4.5, (theme, ground, tone)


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


def last_sent(page):
    """The last request for a reply."""
    *_, last = (it for it in page.events("Network.requestWillBeSent") if it["request"]["method"] == "POST")
    return json.loads(page.call("Network.getRequestPostData", requestId=last["requestId"])["postData"])


def images_sent(page):
    """Their data URLs."""
    turns = last_sent(page)["messages"]
    parts = [part for turn in turns if isinstance(turn["content"], list) for part in turn["content"]]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def test_the_agents_snippets_name_the_chosen_model(server, page):
    open_chat(page, server, "eyes")
    assert page.texts("#snippet")[0].endswith(f"lungfish launch claude --model eyes --url {server.url}")
    choose(page, MARKUP)
    assert MARKUP in shlex.split(page.texts("#snippet")[0], comments=True)


def test_a_message_that_is_stopped_before_its_first_token_stays_in_the_history(server, page):
    open_chat(page, server, MARKUP)
    with server.gate(computed=1):
        page.type("First.")
        page.press("Enter")
        server.wait_for(lambda status: status["requests"])
        page.click("#send")
        assert page.wait_for(".assistant > .note") == ["Stopped"]
    assert ANSWER in send(page, "Second.")
    assert [turn["content"] for turn in last_sent(page)["messages"]] == page.texts(".user") == ["First.", "Second."]


def test_a_double_click_on_send_does_not_stop_the_reply(server, page):
    open_chat(page, server, MARKUP)
    page.type("Hello.")
    with server.gate(reply=1):
        page.double_click("#send")
    assert ANSWER in page.wait_for(".assistant[aria-busy=false]")[0]


def test_a_burst_of_tokens_is_followed_to_its_end_without_a_layout_for_each(server, page):
    def layouts():
        return next(it["value"] for it in page.call("Performance.getMetrics")["metrics"] if it["name"] == "LayoutCount")

    open_chat(page, server, MARKUP)
    event = json.dumps({"choices": [{"delta": {"content": "a\n"}}], "usage": {"completion_tokens": 1}})
    burst = json.dumps(f"data: {event}\n\n" * 500 + "data: [DONE]\n\n")
    page.value(f"{{ const real = fetch; fetch = async (url, it) => it.body ? new Response({burst}) : real(url, it) }}")
    page.call("Performance.enable")
    before = layouts()
    assert send(page, "Hello.").count("a\n") == 500
    assert layouts() - before < 250
    wait_until(lambda: page.value("turns.scrollHeight - turns.scrollTop - turns.clientHeight < 2"), "the reply's end")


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
    assert (page.texts(".unsent"), page.texts(".user:not(.unsent)"), images_sent(page)) == (["Look."], ["Look."], [])


def test_text_that_is_copied_with_a_picture_of_it_is_pasted_as_text(server, page):
    open_chat(page, server, "eyes")
    page.paste({"text/plain": b"A cell", "text/html": b"<td>A cell</td>", "image/png": file_of(picture())})
    assert page.value("document.getElementById('prompt').value") == "A cell"
    assert page.texts("#tray li, #tray-note:not(:empty)") == []


def test_an_open_page_follows_a_server_that_drains_is_gone_and_returns_with_another_model(page, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / "models.toml").write_text("".join(f"[models.{it}]\npath = '{tiny_model()}'\n" for it in ("old", "new")))

    def shows(selector, words):
        wait_until(lambda: words in "".join(page.texts(selector)), f"{words!r} in {selector}")

    flags = ("--context", 64, "--drain-timeout", PATIENCE)
    with Server("old", *flags, home=home, api_key=KEY, gated=True) as old, old.gate(reply=5):
        open_chat(page, old, "old")
        page.type("Hello.")
        page.press("Enter")
        old.wait_for(replied(5))
        old.process.terminate()
        shows("#state", "Stopping")
        assert (old.status()["serving"], metrics(old)["lungfish_serving",]) == (False, 0)
        old.kill_all()

    shows(".assistant .error", "The connection closed before the reply ended.")
    shows("#problem", "The server does not answer.")
    assert not re.search(r"\d", "".join(page.texts("#models, .card:not(:has(#snippet), #chat)")))
    assert "The server does not answer." in send(page, "Again.")

    with Server("new", *flags, "--port", old.url.rpartition(":")[2], home=home, api_key=KEY) as new:
        page.press("Enter")
        shows(".assistant:last-child", "the context is full, so press Clear")
        assert (last_sent(page)["model"], [it["name"] for it in new.status()["models"]]) == ("new", ["new"])
        assert "Press Clear" in send(page, "More.")
        shows("#state", "Serving")
        assert page.texts("#problem") == [""]
