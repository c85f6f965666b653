"""Small requests in each dialect, and raw connections that a test can leave or stop reading."""

import json
import socket
from urllib.parse import urlsplit

MESSAGES, CHAT, COMPLETIONS, RESPONSES = "/v1/messages", "/v1/chat/completions", "/v1/completions", "/v1/responses"
COUNT = "/v1/messages/count_tokens"
REPLYING = (MESSAGES, CHAT, COMPLETIONS, RESPONSES)


def body_for(route, text="Hello", tokens=4, **fields):
    if route == COMPLETIONS:
        return {"model": "any", "prompt": text, "max_tokens": tokens} | fields
    if route == RESPONSES:
        return {"model": "any", "input": text, "max_output_tokens": tokens} | fields
    return {"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": tokens} | fields


def frames(stream_text):
    lines = (line.removeprefix("data: ") for line in stream_text.split("\n") if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def error_of(response, route):
    """The error in a response, which must be in the shape of the route's dialect."""
    assert response.headers["content-type"] == "application/json"
    answer = response.json()
    assert answer.keys() == ({"type", "error"} if route.startswith(MESSAGES) else {"error"})
    assert answer["error"]["type"]
    assert answer["error"]["message"]
    return answer["error"]


def raw_request(route, body):
    payload = json.dumps(body).encode()
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n\r\n".encode() + payload


def connect(url, sending=b""):
    address = urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port), timeout=120)
    connection.sendall(sending)
    return connection
