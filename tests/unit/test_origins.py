"""The patterns of `--allow-origin` and `--allow-host`."""

import pytest

from lungfish.origins import admits_strangers, host_matches, origin_matches, parse_host, parse_origin


@pytest.mark.parametrize(
    ("written", "taken", "refused"),
    [
        ("http://localhost:3000/", "http://localhost:3000", "http://localhost:30001 https://localhost:3000"),
        ("HTTPS://Chat.Example:443", "https://chat.example", "https://chat.example:8443 https://chat.example.org"),
        ("http://localhost:*", "http://localhost http://localhost:5173", "http://localhost.example:80 localhost"),
        ("https://*.example.com", "https://a.b.example.com", "https://example.com https://notexample.com"),
        ("https://*.example.com", "https://a.example.com", "https://a.org/.example.com https://b@a.example.com"),
        ("https://bücher.example", "https://xn--bcher-kva.example", "https://bucher.example"),
        ("http://[0:0::1]:3000", "http://[::1]:3000", "http://[::1] http://[::1"),
        ("app://obsidian.md/*", "app://obsidian.md", "app://other https://obsidian.md"),
        ("vscode-webview://", "vscode-webview://0f3a9c", "vscode-file://vscode-app null"),
        ("chrome-extension://*", "chrome-extension://abcdef", "https://chrome-extension"),
        ("file://", "file://", "null"),
        ("null", "null", "http://null"),
        ("*", "null app://a https://example.com:8443", ""),
    ],
)
def test_an_origin_as_people_write_it_matches_what_browsers_send_and_no_more(written, taken, refused):
    sent = [*taken.split(), *refused.split()]
    assert [origin for origin in sent if origin_matches(origin, [parse_origin(written)])] == taken.split()


@pytest.mark.parametrize(
    ("written", "taken", "refused"),
    [
        ("Host.Docker.Internal", "host.docker.internal:8686 HOST.docker.internal.", "a.host.docker.internal"),
        ("http://my_box:8686/v1", "my_box my_box:9000", "my_box.example a@my_box my_box:x"),
        ("*.ts.net.", "mac.tail1.ts.net", "ts.net cats.net example.com/.ts.net"),
        ("fd00:0::1", "[fd00::1]:8686", "[fd00::2]"),
        ("*", "anything:1", ""),
    ],
)
def test_a_host_matches_on_any_port(written, taken, refused):
    sent = [*taken.split(), *refused.split()]
    assert [host for host in sent if host_matches(host, [parse_host(written)])] == taken.split()


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("localhost:3000", "no scheme. Write it like http://localhost:3000"),
        ("https://example.com/chat", "a path.* write https://example.com"),
        *((it, "not an origin") for it in ("http://a*", "http://a:99999", "http://a b", "http://u@a", "http://:81")),
    ],
)
def test_what_is_no_origin_is_refused_with_what_to_write(written, advice):
    with pytest.raises(ValueError, match=advice):
        parse_origin(written)


def test_a_pattern_admits_strangers_only_if_any_web_page_could_match_it():
    open_to_all = ["*", "null", "https://", "http://*:3000", "https://*.github.io"]
    named = ["http://localhost:*", "https://example.com", "vscode-webview://", "app://obsidian.md"]
    assert [it for it in open_to_all + named if admits_strangers(parse_origin(it))] == open_to_all
    assert [admits_strangers(parse_host(it)) for it in ("*", "*.example.com", "example.com")] == [True, True, False]
