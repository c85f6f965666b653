"""What a model reads in the place of something that it is not shown."""


def left_out(kind: str, cause: str) -> str:
    what = "An image" if kind == "image" else f"Content of type {kind!r}"
    return f"[{what} was left out here: {cause}.]"
