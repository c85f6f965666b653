import errno
import os
import socket

import pytest

from lungfish.errors import StartupError, TooEarlyError
from lungfish.supervision.listener import listen


@pytest.mark.parametrize(("number", "kind"), [(errno.EADDRNOTAVAIL, TooEarlyError), (errno.EACCES, StartupError)])
def test_only_an_address_that_is_not_up_yet_is_worth_another_start(monkeypatch, number, kind):
    def refuse(*_args, **_options):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(socket, "create_server", refuse)
    with pytest.raises(StartupError, match="Check --host") as error:
        listen("127.0.0.1", 0)
    assert type(error.value) is kind
