"""Errors that are meant for the person at the terminal."""

# EX_CONFIG of sysexits.h. Service files name it, so that a mistake is not restarted forever.
EXIT_CONFIGURATION = 78
EXIT_TEMPORARY = 75  # EX_TEMPFAIL, after which they do start the server again.


class StartupError(Exception):
    """Something that a restart cannot fix. Its text is one line: the cause, the numbers and the next step."""


class TooEarlyError(StartupError):
    """Something that the server needs is not there yet: a machine that is still booting, or memory that is in use."""


class UnknownNameError(StartupError):
    """A person has named a model that there is not."""


def unreadable(what: object, error: OSError) -> StartupError:
    return StartupError(f"Cannot read {what}: {error.strerror}.")


def first_error(error: BaseException) -> BaseException:
    """The error itself, out of the groups that nested nurseries wrap it in."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
