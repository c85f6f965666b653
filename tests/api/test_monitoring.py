"""`/metrics`, `lungfish status` and the dashboard, on one real server."""

import json
import re
import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.browser import CHROMIUM, browser
from tests.support.cli import complaint, lungfish
from tests.support.scripted import scripted_model
from tests.support.server import Server, wait_until

KEY = "test-key"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
ANSWER = MARKUP + "".join(f" {number}" for number in range(1000, 1100))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("monitoring") / "home"
    home.mkdir()
    model = scripted_model(f"<think>\nPondering.\n</think>\n\n{ANSWER}")
    (home / "models.toml").write_text(f"[models.{json.dumps(MARKUP)}]\npath = '{model}'")
    with Server(MARKUP, home=home, api_key=KEY, gated=True) as server:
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
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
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


def test_the_dashboard_fits_a_phone_follows_the_theme_and_works_by_keyboard(server, page):
    unlock(page, server, width=360, height=740)
    assert page.value("document.documentElement.scrollWidth") == 360

    def background(scheme):
        page.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        return int(re.search(r"\d+", page.value("getComputedStyle(document.documentElement).backgroundColor"))[0])

    assert background("dark") < 50 < 200 < background("light")

    page.value("document.getElementById('theme').focus()")
    reached = set()
    for _ in range(8):
        page.press("Tab")
        reached.add(page.focused())
    assert reached >= {"copy", "Claude Code", "chat-model", "clear", "prompt", "send"}
