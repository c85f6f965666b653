import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def socket_folder():
    """A socket's path may have about 100 bytes, and on macOS pytest's own folders take nearly all of them."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
