import pytest

from lungfish.device import device_kind
from ops.soak.run import soak


@pytest.mark.skipif(device_kind() != "cpu", reason="only on CPU is a budget a resident size")
def test_a_short_soak_loses_no_token_and_leaks_nothing(tmp_path):
    report = soak("qwen3_5", seed=1, faults=15, seconds=150, folder=tmp_path, wordy=False)
    assert report["problems"] == []
    assert report["faults"] >= 5
    assert report["replies"]["same"] > 10
    assert min(report["requests_with"].values()) > 0
    assert report["runners_peak_mib"] > 0
    assert report["cached_tokens"] > 0
