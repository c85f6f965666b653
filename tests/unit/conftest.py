import pytest

from lungfish.engine.backends.cpu import native


@pytest.fixture(scope="module", params=list(native.usable_builds()))
def kernels(request):
    """Each build of the native kernels that this processor runs."""
    return native.load(request.param, threads=3)
