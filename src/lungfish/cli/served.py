"""A running server's models, as the other commands see them. Only the server knows all that each answers to."""

import time
from urllib.parse import quote

from lungfish.cli.progress import note
from lungfish.cli.running import RequestError, ServerClient
from lungfish.errors import StartupError, UnknownNameError
from lungfish.message import Json

_UNLOAD_SECONDS = 120
_QUIET_SECONDS = 2  # A wait that is longer gets a note.


def listed(server: ServerClient) -> list[Json]:
    """The entries of `/v1/models`, the default first."""
    match server.get("/v1/models"):
        case {"data": [{"owned_by": "lungfish"}, *_] as entries}:
            return list(entries)
    raise StartupError(f"The server at {server.url} is not Lungfish. Check --url.")


def find(server: ServerClient, name: str) -> Json | None:
    entry = server.get(f"/v1/models/{quote(name, safe='', errors='replace')}")
    if not entry.get("fallback", True):
        return dict(entry)
    # A server of an earlier release does not say whether it knew the name.
    return next((entry for entry in listed(server) if entry["id"].casefold() == name.casefold()), None)


def chat_model(server: ServerClient, name: str | None) -> Json:
    """Without a name, the default model, or else the first that chats."""
    chatting = {entry["id"]: entry for entry in listed(server) if entry.get("task", "chat") == "chat"}
    if not chatting:
        raise StartupError("The server has no chat model. Choose one from `lungfish models`, and pull it.")
    entry = find(server, name) if name else next(iter(chatting.values()))
    if not entry or entry["id"] not in chatting:
        raise UnknownNameError(
            f"The server has no chat model named {name!r}. Name one of: {', '.join(chatting)}. "
            "`lungfish models` lists more."
        )
    return entry


def loaded(server: ServerClient) -> dict[str, Json]:
    """By name, the entries of `/status` for the models that have runners."""
    return {model["name"]: model for model in server.get("/status").get("models", ()) if model["state"] != "stopped"}


def unload(server: ServerClient, name: str) -> None:
    """Returns once the model's runners have been stopped."""
    began, noted = time.monotonic(), False
    while not _ask_to_unload(server, name):
        if (waited := time.monotonic() - began) > _UNLOAD_SECONDS:
            raise StartupError(
                f"{name} is still in use after {_UNLOAD_SECONDS} s. `lungfish status` shows its requests."
            )
        if waited > _QUIET_SECONDS and not noted:
            noted = True
            note(f"Waiting for {name} to finish its requests and save its prompt cache.")
        time.sleep(0.1)


def _ask_to_unload(server: ServerClient, name: str) -> bool:
    """Tells whether that is done. A new scheduler, or another request's `keep_alive`, undoes an earlier asking."""
    try:
        server.post("/api/generate", {"model": name, "keep_alive": 0})
    except RequestError as error:
        if error.code == "not_found":
            raise StartupError("The server is of an older version. Run `lungfish restart` first.") from None
        raise
    models = server.get("/status").get("models")  # There are none while the scheduler restarts.
    return bool(models) and all(model["state"] == "stopped" for model in models if model["name"] == name)
