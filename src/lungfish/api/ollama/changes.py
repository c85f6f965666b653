"""Ollama's routes that change which models there are. No request may, so each refusal says what does."""

from lungfish.api.errors import ApiError

CHANGES = {
    "pull": "Run `lungfish pull NAME` on the server's machine; `lungfish models` lists the names.",
    "delete": "Run `lungfish rm NAME` on the server's machine.",
    "create": "Add a table for the model to the server's models.toml.",
    "copy": "Give the model another name with `aliases` in the server's models.toml.",
    "push": "Upload the model's folder with `hf upload`.",
}


def refusal(change: str) -> ApiError:
    return ApiError(400, "not_served", f"This is Lungfish, where a request cannot {change} a model. {CHANGES[change]}")
