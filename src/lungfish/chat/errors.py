"""How any stage of admission turns a request away."""

from lungfish.messages.refusal import Invalid, Refusal


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def invalid(field: str, message: str) -> RefusedError:
    return RefusedError(Invalid(field=field, message=message))
