"""A stand-in for the few calls that Lungfish makes into macOS, and readings of Macs' memory to answer with."""

import ctypes
import struct
from typing import NamedTuple

from lungfish import macos

GIB, PAGE = 2**30, 16384
NORMAL, WARNING, CRITICAL = 1, 2, 4


class VmStat(NamedTuple):
    """Pages, as `vm_stat` prints them."""

    gib: int
    free: int
    active: int
    inactive: int
    speculative: int
    wired: int
    purgeable: int
    file_backed: int
    anonymous: int
    compressor: int

    @property
    def pressure(self):
        """By xnu's rule for a warning: the compressor holds more than half of the memory that can be paged."""
        return WARNING if self.compressor > self.free + self.active + self.inactive + self.speculative else NORMAL


# Output of `vm_stat` that people have put in public repositories. The pressure level is not part of it.
PUBLISHED = {
    "8 GB, swapping": VmStat(8, 5770, 77895, 75895, 2860, 134689, 5557, 48624, 108026, 175216),
    "16 GB, busy": VmStat(16, 7390, 270178, 255437, 14433, 155419, 13941, 184527, 355521, 306259),
    "24 GB, busy": VmStat(24, 7015, 304073, 300360, 2540, 298060, 6682, 216533, 390440, 606830),
    "32 GB, busy": VmStat(32, 130912, 823431, 805511, 21894, 127718, 21054, 438304, 1212532, 153447),
    "64 GB, busy": VmStat(64, 218300, 1710528, 1690555, 19287, 289969, 33053, 1028761, 2372980, 224419),
    "64 GB, idle": VmStat(64, 1616097, 914186, 579357, 829846, 164337, 125376, 1300312, 1023077, 35364),
}
# Made up, where no such output was found. In the idle ones, a download has just filled the file cache.
CONSTRUCTED = {
    "8 GB, idle": VmStat(8, 6000, 200000, 195000, 5000, 70000, 4000, 280000, 120000, 15000),
    "8 GB, busy": VmStat(8, 4000, 130000, 127000, 1000, 95000, 3000, 88000, 170000, 135000),
    "16 GB, idle": VmStat(16, 12000, 450000, 440000, 10000, 90000, 10000, 680000, 220000, 10000),
    "32 GB, idle": VmStat(32, 30000, 950000, 930000, 20000, 120000, 20000, 1550000, 350000, 0),
}
READINGS = PUBLISHED | CONSTRUCTED


class System:
    """Writes its answers at the byte offsets that a C compiler gives for xnu's `struct vm_statistics64`."""

    def __init__(self, reading):
        self.attributes, self.wired_limit_mb = {}, 0
        self.show(reading)

    def show(self, reading, pressure=None):
        self.reading, self.pressure = reading, pressure or reading.pressure

    def mach_host_self(self):
        return 515

    def host_statistics64(self, host, flavour, pages, words):
        if (host, flavour, words.contents.value) != (515, 4, 38):
            return 5
        it, answer = self.reading, bytearray(b"\x7f" * 152)
        struct.pack_into("4I", answer, 0, it.free + it.speculative, it.active, it.inactive, it.wired)
        struct.pack_into("2I", answer, 88, it.purgeable, it.speculative)
        struct.pack_into("4I", answer, 128, it.compressor, 0, it.file_backed, it.anonymous)
        ctypes.memmove(pages, bytes(answer), len(answer))
        return 0

    def sysctlbyname(self, name, value, size, _new, _new_size):
        answer = {
            b"hw.memsize": struct.pack("Q", self.reading.gib * GIB),
            b"hw.pagesize": struct.pack("q", PAGE),
            b"kern.memorystatus_vm_pressure_level": struct.pack("I", self.pressure),
            b"iogpu.wired_limit_mb": struct.pack("I", self.wired_limit_mb),
        }[name]
        if size.contents.value < len(answer):
            return -1
        ctypes.memmove(value, answer, len(answer))
        return 0

    def getxattr(self, path, name, *_rest):
        return len(self.attributes[path, name]) if (path, name) in self.attributes else -1

    def setxattr(self, path, name, value, size, *_rest):
        self.attributes[path, name] = value[: size.value]


def pretend_mac(monkeypatch, reading="16 GB, idle"):
    system = System(READINGS[reading])
    monkeypatch.setattr(macos, "is_mac", lambda: True)
    monkeypatch.setattr(macos, "_system", lambda: system)
    monkeypatch.setattr(macos, "_host_port", system.mach_host_self)
    return system
