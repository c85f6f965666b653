"""A thought's `encrypted_content`, which is all that some clients send back. It is encoded, and no secret."""

import base64

_VERSION = "lungfish1."


def seal(thought: str) -> str:
    return _VERSION + base64.b64encode(thought.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty for what another server sealed."""
    if not sealed.startswith(_VERSION):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_VERSION)).decode()
    except ValueError:
        return ""
