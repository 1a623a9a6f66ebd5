"""A simulated disk that keeps synced writes and, after a power loss, any subset of the others."""

import random
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

HEADER = struct.Struct("=4Q")  # As in write_log.c.


class SystemCall(IntEnum):
    WRITE, DURABLE_WRITE, SYNC, RENAME, UNLINK, ACKNOWLEDGE = range(6)


class LogRecord(NamedTuple):
    """`name` is a path relative to the logged directory."""

    call: int
    offset: int
    name: str
    data: bytes


def read_log(log: bytes) -> Iterator[LogRecord]:
    end = 0
    while end < len(log):
        call, offset, name_size, data_size = HEADER.unpack_from(log, end)
        name_start = end + HEADER.size
        data_start = name_start + name_size
        end = data_start + data_size
        yield LogRecord(call, offset, log[name_start:data_start].decode(), log[data_start:end])


def _write_at(content: bytearray, offset: int, data: bytes) -> None:
    content += bytes(max(0, offset - len(content)))
    content[offset : offset + len(data)] = data


class _File:
    def __init__(self) -> None:
        self.synced = bytearray()
        self.unsynced: list[tuple[int, bytes]] = []

    def simulate_power_loss(
        self, rng: random.Random, survival_probability: float, sector_bytes: int
    ) -> bytearray:
        content = self.synced.copy()
        for offset, data in self.unsynced:
            for start in range(0, len(data), sector_bytes):
                if rng.random() < survival_probability:
                    _write_at(content, offset + start, data[start : start + sector_bytes])
        return content


class SimulatedDisk:
    """One directory. Until it is synced, its entries can be lost and reordered like writes."""

    def __init__(self) -> None:
        self._names: dict[str, _File] = {}
        self._synced_names: dict[str, _File] = {}
        self._changes: list[dict[str, _File | None]] = []

    def _change_entries(self, change: dict[str, _File | None]) -> None:
        self._changes.append(change)
        self._names = _apply_entry_change(self._names, change)

    def apply_record(self, record: LogRecord) -> None:
        """`record.name` is a file's name after a slash, or empty for the directory."""
        call, offset, name, data = record
        if not name:
            self._synced_names, self._changes = self._names, []
            return
        if not name.endswith(".mdb"):  # Lock files are reinitialised at the next open.
            return
        if name not in self._names:
            self._change_entries({name: _File()})
        file = self._names[name]
        match call:
            case SystemCall.WRITE:
                file.unsynced.append((offset, data))
            case SystemCall.DURABLE_WRITE:
                _write_at(file.synced, offset, data)
            case SystemCall.SYNC:
                for write in file.unsynced:
                    _write_at(file.synced, *write)
                file.unsynced = []
            case SystemCall.RENAME:
                self._change_entries({name: None, data.decode(): file})
            case SystemCall.UNLINK:
                self._change_entries({name: None})

    def make_image(self, rng: random.Random, survival_probability: float) -> dict[str, bytearray]:
        """Return the files after a power loss, which each unsynced sector or entry may survive."""
        names, sector_bytes = self._synced_names, rng.choice((512, 4096))
        for change in self._changes:
            if rng.random() < survival_probability:
                names = _apply_entry_change(names, change)
        return {
            name[1:]: file.simulate_power_loss(rng, survival_probability, sector_bytes)
            for name, file in names.items()
        }


def _apply_entry_change(
    names: dict[str, _File], change: dict[str, _File | None]
) -> dict[str, _File]:
    return {name: file for name, file in {**names, **change}.items() if file}
