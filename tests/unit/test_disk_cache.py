import errno
import os
import resource
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from lungfish.cache import files, store
from lungfish.cache.chain import Chain
from lungfish.cache.format import DamagedError, NewerFormatError, encode_header
from lungfish.cache.store import Store
from lungfish.messages.bulk import Packed, Tensor
from lungfish.messages.entry import BLOCK, ROOT
from lungfish.messages.persistence import Inventory, Lost, NotStored, Stored
from lungfish.tokens import pack

A, B = "a" * 32, "b" * 32
PAYLOAD = 10_000
FILE = PAYLOAD + 500  # At least the size of one file, with its header.


def chain(*blocks):
    """One block for each number, so equal numbers are a shared prefix."""
    return Chain(pack(token for number in blocks for token in [number] * BLOCK)).blocks


def packed(entry, setup=A):
    tensor = Tensor(name="kv.0.0", dtype="U8", shape=(PAYLOAD,), size=PAYLOAD)
    return Packed(setup=setup, entry=entry, tensors=(tensor,), payload=(entry.key.encode() * PAYLOAD)[:PAYLOAD])


class Client:
    """A store, and what a scheduler would believe from its news."""

    def __init__(self, root, room=1000, setup=A):
        self.root, self.setup, self.believed, self.refused = root, setup, {}, []
        self.store = Store(root, room * FILE, self._hear)
        self.store.hold(setup, f"model-{setup[0]}")

    def _hear(self, news):
        match news:
            case Inventory(entries=entries):
                self.believed = {entry.key: entry for entry in entries}
            case Stored(entry=entry):
                self.believed[entry.key] = entry
            case NotStored(key=key):
                self.refused.append(key)
            case Lost(keys=keys):
                self.believed = {key: entry for key, entry in self.believed.items() if key not in keys}

    def write(self, entries):
        for entry in entries:
            self.store.write(packed(entry, self.setup))
        return self

    def read(self, entry):
        try:
            return self.store.read(self.setup, entry.key)
        except (DamagedError, NewerFormatError, OSError) as error:
            self.store.reject(self.setup, entry.key, error)
            return None

    def path(self, entry):
        return files.path_of(self.root / self.setup, entry.key)

    def has(self, entries):
        return self.believed.keys() == {entry.key for entry in entries} == files.keys_in(self.root / self.setup)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


def test_entries_outlive_the_process_in_order_of_use_and_are_private(root):
    first, second = chain(1), chain(2)
    writer = Client(root).write(first + second)
    writer.store.touch(A, [first[0].key])
    reader = Client(root)
    assert list(reader.believed.values()) == second + first
    assert reader.read(first[0]) == packed(first[0])
    assert {stat.S_IMODE(path.stat().st_mode) for path in [root, *root.rglob("*")]} == {0o700, 0o600}


# Never change this: homes hold files like it, and every later release has to open them.
VERSION_1 = (
    b"\x00\x02\x00\x00\x00\x00\x00\x00"
    b'{"__metadata__":{"format":"lungfish-prompt-cache","version":"1","checksum":"32a6'
    b'7922b17ebd6e9fbf6f5850abdd60","setup":"aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa","entry"'
    b':"{\\"kind\\":\\"checkpoint\\",\\"key\\":\\"9662639f6a3bf950126e97f9bee2dd33\\",\\"parent'
    b'\\":\\"6024c035c8c2af661e2aae932267b9f7\\",\\"start\\":256,\\"end\\":257,\\"system\\":fal'
    b'se}","outline":"[{\\"dict\\":{\\"cache\\":[{\\"array\\":0},null]}}]"},"kv.0.0":{"dtype'
    b'":"F32","shape":[1,1,1,2],"data_offsets":[0,8]},"state.0":{"dtype":"F32","shape"'
    b':[1],"data_offsets":[8,12]}}    '
    b"\x00\x00\x80?\x00\x00\x00@\x00\x00@@"
)


def test_a_file_of_format_1_still_opens(root):
    entry = Chain(pack(range(BLOCK + 1))).checkpoint(BLOCK + 1)
    (root / A).mkdir(parents=True)
    files.path_of(root / A, entry.key).write_bytes(VERSION_1)
    read = Store(root, FILE, print).read(A, entry.key)
    assert (read.entry, read.outline) == (entry, [{"dict": {"cache": [{"array": 0}, None]}}])
    assert [(tensor.name, tensor.shape) for tensor in read.tensors] == [("kv.0.0", (1, 1, 1, 2)), ("state.0", (1,))]
    assert np.frombuffer(read.payload, "<f4").tolist() == [1, 2, 3]


def test_the_safetensors_library_reads_our_files(root):
    [entry] = chain(1)
    with safetensors.safe_open(Client(root).write([entry]).path(entry), "numpy") as file:
        assert file.metadata()["version"] == "1"
        assert file.get_tensor("kv.0.0").tobytes() == packed(entry).payload


def edited(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def replaced(make):
    return lambda path: (path.unlink(), make(path))


def other_file(entry, setup=A):
    return edited(lambda _: encode_header(packed(entry, setup)) + packed(entry).payload)


DAMAGE = {
    "empty": edited(lambda data: b""),
    "truncated": edited(lambda data: data[:-1]),
    "extended": edited(lambda data: data + b"\0"),
    "flipped": edited(lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
    "retyped": edited(lambda data: data.replace(b'"U8"', b'"I8"')),
    "noise": edited(lambda data: np.random.default_rng(0).bytes(len(data))),
    "nested": edited(lambda data: (50_000).to_bytes(8, "little") + b"[" * 50_000),
    "foreign": edited(lambda data: (8).to_bytes(8, "little") + b"{}      "),
    "another entry": other_file(chain(1, 7)[1]),
    "another setup": other_file(chain(1, 2)[1], B),
    "a pipe": replaced(os.mkfifo),
    "a link": replaced(lambda path: path.symlink_to(files.LABEL)),
}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_a_miss_and_one_line_and_is_written_again(root, damage, restart):
    entries = chain(1, 2, 3)
    client = Client(root).write(entries)
    DAMAGE[damage](client.path(entries[1]))
    with capture_logs() as lines:
        client = Client(root) if restart else client
        assert client.read(entries[1]) is None
        client.store.tidy(closely=True)
    assert [line["event"] for line in lines] == ["dropped a damaged cache file"]
    assert client.has(entries[:1])
    assert client.write(entries).has(entries)
    assert client.read(entries[1]) == packed(entries[1])


def test_newer_files_and_other_peoples_files_are_left_alone(root):
    entries = chain(1) + chain(2)
    client = Client(root).write(entries)
    for entry in entries:
        edited(lambda data: data.replace(b'"version":"1"', b'"version":"2"'))(client.path(entry))
    for path in (root / "notes.txt", root / A / "mine.safetensors"):
        path.write_text("mine")
    before = {path: path.read_bytes() for path in root.rglob("*.*")}
    with capture_logs() as lines:
        client = Client(root).write(entries)
        client.store.tidy(closely=True)
    assert (client.believed, len(client.refused), len(lines)) == ({}, 2, 1)
    assert {path: path.read_bytes() for path in root.rglob("*.*")} == before


def test_a_half_written_file_is_swept_away(root):
    Client(root)
    (root / A / files.DRAFT).write_bytes(b"half")
    Client(root)
    assert not (root / A / files.DRAFT).exists()


def test_a_deleted_folder_is_reported_and_made_again(root):
    entries = chain(1, 2)
    client = Client(root).write(entries)
    shutil.rmtree(root)
    with capture_logs() as lines:
        client.store.tidy()
    assert (client.believed, len(lines)) == ({}, 1)
    assert files.is_held(root / A)
    assert client.write(entries).has(entries)


def test_a_block_whose_parent_is_missing_is_refused(root):
    entries = chain(1, 2)
    assert Client(root).write(entries[1:]).refused == [entries[1].key]


def test_a_disk_that_refuses_costs_one_line_and_leaves_no_draft(root):
    client = Client(root)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with capture_logs() as lines:
        resource.setrlimit(resource.RLIMIT_FSIZE, (PAYLOAD // 2, limits[1]))
        try:
            client.write(chain(1) + chain(2))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [line["cause"] for line in lines] == [os.strerror(errno.EFBIG)]
    assert len(client.refused) == 2
    assert os.listdir(root / A) == [files.LABEL]  # noqa: PTH208
    assert client.write(chain(1)).has(chain(1))


def test_a_read_only_folder_still_gives_hits():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as home:
        root = Path(home, "cache")
        Client(root).write(chain(1))
        for path in [Path(home), root, *root.rglob("*")]:
            os.chown(path, user or 65534, -1)  # Permissions do not bind root.
            path.chmod(0o500)
        os.seteuid(user or 65534)
        try:
            with capture_logs() as lines:
                client = Client(root).write(chain(2) + chain(3))
            assert client.read(chain(1)[0]) == packed(chain(1)[0])
        finally:
            os.seteuid(user)
        assert client.has(chain(1))
        assert [line["cause"] for line in lines] == [os.strerror(errno.EACCES)]


def test_the_last_of_the_disk_is_left_free(root, monkeypatch):
    usage = shutil.disk_usage(root.parent)

    def small_disk(_):
        used = sum(path.stat().st_size for path in root.rglob("*.safetensors"))
        return usage._replace(total=100 * FILE, free=13 * FILE - used)

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    client = Client(root).write(chain(1, 2)).write(chain(3, 4, 5, 6))
    assert client.has(chain(3, 4, 5))


def test_a_stuck_lock_holder_costs_writes_and_one_line(root, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_TIMEOUT", 0.01)
    Client(root).write(chain(1))
    with files.locked(root, 0), capture_logs() as lines:
        client = Client(root).write(chain(2))
    assert client.has(chain(1))
    assert len(lines) == 1
    assert client.write(chain(2)).has(chain(1) + chain(2))


def test_setups_that_no_server_holds_go_first_then_the_oldest_from_its_end(root):
    client = Client(root, room=6).write(chain(1, 2, 3))
    Client(root, setup=B).write(chain(4, 5)).store.close()
    client.write(chain(6, 7, 8))
    client.store.tidy()
    assert not (root / B).exists()
    assert client.write(chain(9)).has(chain(1, 2) + chain(6, 7, 8) + chain(9))


def test_use_by_another_server_saves_an_entry_from_eviction(root):
    client = Client(root, room=2).write(chain(1) + chain(2))
    Client(root).store.touch(A, [chain(1)[0].key])
    assert client.write(chain(3)).has(chain(1) + chain(3))


def test_a_conversation_larger_than_the_cap_keeps_its_start(root):
    assert Client(root, room=2).write(chain(1, 2, 3, 4)).has(chain(1, 2))


def test_a_lower_cap_applies_at_start(root):
    Client(root).write(chain(1, 2, 3, 4))
    assert Client(root, room=2).has(chain(1, 2))


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.sampled_from(["write", "write", "write", "delete", "touch", "unlink", "damage", "crash"]),
            st.lists(st.integers(0, 1), min_size=1, max_size=4),
        ),
        min_size=8,
        max_size=25,
    )
)
def test_servers_in_one_home_keep_the_cap_leave_no_holes_and_know_what_is_there(steps):
    with tempfile.TemporaryDirectory() as home, capture_logs():
        root = Path(home, "cache")
        clients = [Client(root, 7, setup) for setup in (A, A, B)]
        for who, action, blocks in steps:
            client, entries = clients[who], chain(*blocks)
            match action:
                case "write":
                    assert client.write(entries).read(entries[-1]) == packed(entries[-1], client.setup)
                case "delete":
                    client.store.delete(client.setup, [entries[-1].key])
                case "touch":
                    client.store.touch(client.setup, [entry.key for entry in entries])
                case "unlink":
                    client.path(entries[0]).unlink(missing_ok=True)
                case "damage":
                    client.path(entries[-1]).write_bytes(b"damaged")
                    assert client.read(entries[-1]) is None
                case "crash":
                    client.store.close()
                    clients[who] = Client(root, 7, client.setup)
            assert sum(path.stat().st_size for path in root.rglob("*.safetensors")) <= 7 * FILE
        for client in clients:
            client.store.tidy()
        for client in clients:
            assert client.has(client.believed.values())
            assert {entry.parent for entry in client.believed.values()} <= {ROOT, *client.believed}
            client.store.close()


def command(root, *arguments):
    line = [sys.executable, "-m", "lungfish", "cache", *arguments]
    return subprocess.run(line, env=os.environ | {"LUNGFISH_HOME": str(root.parent)}, capture_output=True, text=True)


def test_the_command_lists_and_clears_under_a_running_server(root):
    assert "is empty" in command(root, "list").stdout
    running = Client(root).write(chain(1, 2))
    Client(root, setup=B).write(chain(3)).store.close()
    _, *rows, total = [line.split() for line in command(root, "list").stdout.splitlines()]
    assert [(row[0], row[2], row[-1]) for row in rows] == [("model-b", "1", "no"), ("model-a", "2", "yes")]
    assert total[:2] == ["3", "entries,"]
    assert "nothing for 'model-c'" in command(root, "clear", "model-c").stderr
    (root.parent / "models.toml").write_text("[models.b]\npath = 'b'\naliases = ['model-b', 'short']")
    assert command(root, "clear", "Short").stdout.startswith("Deleted 1 entry")
    assert files.setup_folders(root) == [root / A]
    assert command(root, "clear").stdout.startswith("Deleted 2 entries")
    running.store.tidy()
    assert running.has([])
