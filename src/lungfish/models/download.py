"""Downloading a repository into the Hugging Face cache.

huggingface_hub throws a partial file away when its process ends. So weights are fetched here, into the blob where it
would have put them, and it then only links them.
"""

import fcntl
import hashlib
import re
import shutil
from collections.abc import Callable
from fnmatch import fnmatch
from io import SEEK_END, BufferedRandom
from pathlib import Path

import httpx2
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
    get_session,
    hf_raise_for_status,
)

from lungfish.errors import StartupError
from lungfish.model_files import WEIGHT_FILES
from lungfish.models.hub import Listing, explain_errors
from lungfish.models.tasks import MODULES_FILE
from lungfish.models.weights import Progress, Repo, absence_mark
from lungfish.sizes import format_size

_SPARE_DISK = 256 * 2**20


def download(listing: Listing, progress: Progress) -> Path:
    repo = listing.repo
    snapshot = repo.snapshot(listing.commit)
    disable_progress_bars()
    with explain_errors(repo):
        (repo.storage / "blobs").mkdir(parents=True, exist_ok=True)
        blobs = {name: _blob(listing, name) for name in listing.sizes if fnmatch(name, WEIGHT_FILES)}
        done = {name: _bytes_here(blob) for name, blob in blobs.items()}
        total = sum(listing.sizes.values())
        _check_disk(repo, total - sum(done.values()))

        def reached(name: str, position: int) -> None:
            done[name] = position
            progress(repo.id, sum(done.values()), total)

        if MODULES_FILE not in listing.sizes:
            (mark := absence_mark(snapshot, MODULES_FILE)).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        # Weights come last, so that a snapshot which has them is whole.
        for name in sorted(listing.sizes, key=lambda name: name in blobs):
            if name in blobs:
                _fetch(listing, name, blobs[name], reached)
            hf_hub_download(repo.id, name, revision=listing.commit)
            reached(name, listing.sizes[name])
        (repo.storage / "refs").mkdir(exist_ok=True)
        (repo.storage / "refs" / "main").write_text(listing.commit)
    return snapshot


def _blob(listing: Listing, name: str) -> Path:
    etag = get_hf_file_metadata(hf_hub_url(listing.repo.id, name, revision=listing.commit)).etag
    if not etag or not re.fullmatch(r"[\w-]+", etag):
        raise ValueError(etag)
    return listing.repo.storage / "blobs" / etag


def _partial(blob: Path) -> Path:
    return blob.with_suffix(".lungfish.incomplete")


def _bytes_here(blob: Path) -> int:
    return next((file.stat().st_size for file in (blob, _partial(blob)) if file.exists()), 0)


def _check_disk(repo: Repo, needed: int) -> None:
    if needed + _SPARE_DISK > (free := shutil.disk_usage(repo.storage).free):
        raise StartupError(
            f"{repo} needs {format_size(needed + _SPARE_DISK)} of disk, and {constants.HF_HUB_CACHE} has "
            f"{format_size(free)} free. Make room, or set HF_HOME to a folder on another disk."
        )


def _fetch(listing: Listing, name: str, blob: Path, reached: Callable[[str, int], None]) -> None:
    url = hf_hub_url(listing.repo.id, name, revision=listing.commit)
    with _partial(blob).open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Waits for another pull of the same file.
        if blob.exists():
            _partial(blob).unlink(missing_ok=True)
            return
        while (start := file.seek(0, SEEK_END)) < listing.sizes[name]:
            try:
                _append(url, file, lambda position: reached(name, position))
            except httpx2.TransportError:
                if file.tell() <= start:  # Retry for as long as each try gets further.
                    raise
            else:
                break
        if not _is_whole(file, listing.sizes[name], blob.name):
            _partial(blob).unlink()
            raise StartupError(f"{name} of {listing.repo} arrived damaged, and was deleted. Try again.")
        _partial(blob).rename(blob)


def _append(url: str, file: BufferedRandom, reached: Callable[[int], None]) -> None:
    headers = build_hf_headers() | {"Accept-Encoding": "identity", "Range": f"bytes={file.tell()}-"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
        hf_raise_for_status(response)
        if response.status_code != 206:  # The server sends it all again.
            file.truncate(0)
            file.seek(0)
        for chunk in response.iter_bytes():
            file.write(chunk)
            reached(file.tell())


def _is_whole(file: BufferedRandom, size: int, etag: str) -> bool:
    if file.seek(0, SEEK_END) != size:
        return False
    file.seek(0)
    # The Hub names a large file by its SHA-256.
    return len(etag) != 64 or hashlib.file_digest(file, "sha256").hexdigest() == etag
