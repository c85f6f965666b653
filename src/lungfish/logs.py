"""One way of logging for every process. Prompt and reply text never go into a log."""

import sys

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from lungfish.settings import Settings


def configure_logging(settings: Settings, role: str) -> None:
    def add_role(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
        return {"role": role, **event}

    render: list[Processor]
    if settings.log_format == "json":
        render = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    else:
        # A plain traceback, since a rich one shows local variables and so prompts.
        plain = structlog.dev.plain_traceback
        render = [structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), exception_formatter=plain)]
    structlog.configure(
        processors=[add_role, structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), *render],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
