import json
import shutil
import subprocess
import sys

from tokenizers import Tokenizer

from ops.benchmark import embeddings
from tests.support.models import tiny_model


def test_passages_vary_in_length_though_the_tokenizer_is_saved_to_cut_and_pad(tmp_path):
    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))  # Its tokens are bytes.
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding(length=128)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    passages = embeddings.passages_for(tmp_path, 50)
    lengths = sorted(map(len, passages))
    assert embeddings.SHORTEST <= lengths[0] < 64 < 192 < lengths[-1] <= embeddings.LONGEST
    assert not any("  " in passage or "\n" in passage for passage in passages)


def test_a_peer_that_ends_fails_the_run_and_its_log_is_named(tmp_path):
    options = ["--peer-python", shutil.which("false"), "--tasks", "embed", "--embed-model", tiny_model()]
    command = [sys.executable, "-m", "ops.benchmark.embeddings", *options, "--passages", "2", "--out", tmp_path]
    assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode == 1
    (note,) = json.loads((tmp_path / "results.json").read_text())["notes"]
    assert note == f"embed failed: sentence-transformers ended; see {tmp_path}/work/sentence-transformers.log"
