"""Calls into macOS that Python has no module for. The layouts and constants are those of xnu's headers."""

import ctypes
import os
import plistlib
import sys
from ctypes import c_int, c_size_t, c_uint32, c_uint64, pointer, sizeof
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

Pressure = Literal["normal", "warning", "critical"]

_HOST_VM_INFO64 = 4
_PRESSURES: dict[int, Pressure] = {2: "warning", 4: "critical"}
_BACKUP_EXCLUSION = b"com.apple.metadata:com_apple_backup_excludeItem"


class MacMemory(NamedTuple):
    """In bytes."""

    total: int
    free: int
    file_backed: int
    anonymous: int  # Programs' own memory that is neither wired nor compressed.
    purgeable: int  # Of that, what the kernel may throw away.
    wired: int
    pressure: Pressure


class _VmStatistics64(ctypes.Structure):
    """Revision 1, which a newer kernel also serves."""

    _fields_ = [
        (name, kind)
        for kind, names in (
            (c_uint32, "free active inactive wired"),
            (c_uint64, "zero_fills reactivations pageins pageouts faults cow_faults lookups hits purges"),
            (c_uint32, "purgeable speculative"),
            (c_uint64, "decompressions compressions swapins swapouts"),
            (c_uint32, "compressor throttled external internal"),
            (c_uint64, "uncompressed_in_compressor"),
        )
        for name in names.split()
    ]


def is_mac() -> bool:
    return sys.platform == "darwin"


def read_memory() -> MacMemory:
    """The figures may be a second old: past a few calls a second from all programs, the kernel repeats its answer."""
    pages, words = _VmStatistics64(), c_uint32(sizeof(_VmStatistics64) // sizeof(c_int))
    if status := _system().host_statistics64(_host_port(), _HOST_VM_INFO64, pointer(pages), pointer(words)):
        raise OSError(f"macOS did not tell how much memory is free: host_statistics64 returned {status}")
    page = sysctl("hw.pagesize")
    return MacMemory(
        total=sysctl("hw.memsize"),
        free=page * (pages.free - pages.speculative),  # Pages that were read ahead count as file-backed too.
        file_backed=page * pages.external,
        anonymous=page * pages.internal,
        purgeable=page * pages.purgeable,
        wired=page * pages.wired,
        pressure=_PRESSURES.get(sysctl("kern.memorystatus_vm_pressure_level"), "normal"),
    )


def wired_limit() -> int:
    """The bytes that the user has allowed the GPU to wire, or 0 if that is left to the system."""
    return sysctl("iogpu.wired_limit_mb") * 2**20


def sysctl(name: str) -> int:
    """A number of 32 or 64 bits, or 0 if there is none of that name."""
    value, size = c_uint64(), c_size_t(sizeof(c_uint64))
    failed = _system().sysctlbyname(name.encode(), pointer(value), pointer(size), None, c_size_t(0))
    return 0 if failed else value.value


def exclude_from_backups(folder: Path) -> None:
    """Sets the attribute that `tmutil addexclusion` does, where the file system has attributes."""
    path, value = os.fsencode(folder), plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)
    if _system().getxattr(path, _BACKUP_EXCLUSION, None, c_size_t(0), 0, 0) < 0:
        _system().setxattr(path, _BACKUP_EXCLUSION, value, c_size_t(len(value)), 0, 0)


@cache
def _system() -> ctypes.CDLL:
    return ctypes.CDLL("/usr/lib/libSystem.B.dylib")


@cache
def _host_port() -> int:
    """Each call would take another reference to it."""
    return int(_system().mach_host_self())
