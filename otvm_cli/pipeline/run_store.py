"""The cache's files: a directory for each run key, with checksummed mattes and predictor states."""

import json
import shutil
import struct
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from otvm_cli.pipeline.matte_codec import (
    CachedMatte,
    FrameInfo,
    compress_bytes,
    decode_matte,
    encode_matte,
)

CACHE_VERSION = 1
BANK_VERSION = 2
_MAGIC = b"OTVM"
_PREFIX = struct.Struct("<4sII")  # magic, CACHE_VERSION, CRC-32 of the rest
_MATTE_SUFFIX, _STATE_SUFFIX = ".matte", ".state"


class FrameAddress(NamedTuple):
    key: str  # digest of all that the run depends on
    frame_index: int


class PredictorState(NamedTuple):
    """The predictor after the frame at whose address this is stored."""

    tensors: bytes  # in safetensors format
    bank_version: int
    dtype: str  # `--precision auto` differs by device, and a bank suits only its own dtype


class RunStore:
    """A missing, truncated or corrupt file reads as None, so writes need no rename or fsync."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def write_matte(self, address: FrameAddress, matte: CachedMatte) -> None:
        self._write_record(address, _MATTE_SUFFIX, matte.info._asdict(), encode_matte(matte))

    def read_matte(self, address: FrameAddress) -> CachedMatte | None:
        record = self._read_record(address, _MATTE_SUFFIX)
        return record and decode_matte(record[1], FrameInfo(**record[0]))

    def read_info(self, address: FrameAddress) -> FrameInfo | None:
        """Verify a matte's checksum, and return its metadata."""
        record = self._read_record(address, _MATTE_SUFFIX)
        return record and FrameInfo(**record[0])

    def write_state(self, address: FrameAddress, state: PredictorState) -> None:
        header = {"bank_version": state.bank_version, "dtype": state.dtype}
        self._write_record(address, _STATE_SUFFIX, header, compress_bytes(state.tensors))

    def read_state(self, address: FrameAddress) -> PredictorState | None:
        record = self._read_record(address, _STATE_SUFFIX)
        return record and PredictorState(zlib.decompress(record[1]), **record[0])

    def has_state(self, address: FrameAddress, dtype: str) -> bool:
        record = self._read_record(address, _STATE_SUFFIX)
        return record is not None and record[0]["dtype"] == dtype

    def list_indices(self, key: str) -> set[int]:
        """Return the frame indices that have a matte file under `key`, without verifying them."""
        stems = (path.stem for path in (self._directory / key).glob(f"*{_MATTE_SUFFIX}"))
        return {int(stem) for stem in stems if stem.isdecimal()}

    def prune(self, mattes: Collection[FrameAddress], states: Collection[FrameAddress]) -> None:
        """Delete every file but the mattes and states at these addresses."""
        retained = {self._get_path(address, _MATTE_SUFFIX) for address in mattes}
        retained |= {self._get_path(address, _STATE_SUFFIX) for address in states}
        keys = {address.key for address in mattes}
        for directory in list(self._directory.glob("*/")):
            if directory.name not in keys:
                shutil.rmtree(directory, ignore_errors=True)
                continue
            for path in set(directory.iterdir()) - retained:
                path.unlink(missing_ok=True)

    def _get_path(self, address: FrameAddress, suffix: str) -> Path:
        return self._directory / address.key / f"{address.frame_index:06d}{suffix}"

    def _write_record(
        self, address: FrameAddress, suffix: str, header: Mapping[str, Any], payload: bytes
    ) -> None:
        body = json.dumps(header).encode() + b"\n" + payload
        path = self._get_path(address, suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_create_prefix(address, body) + body)

    def _read_record(
        self, address: FrameAddress, suffix: str
    ) -> tuple[dict[str, Any], memoryview] | None:
        try:
            data = self._get_path(address, suffix).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not data.startswith(_create_prefix(address, memoryview(data)[_PREFIX.size :])):
            return None
        header_end = data.index(b"\n", _PREFIX.size)
        return json.loads(data[_PREFIX.size : header_end]), memoryview(data)[header_end + 1 :]


def _create_prefix(address: FrameAddress, body: bytes | memoryview) -> bytes:
    """The checksum includes `address`, so a file under another frame's name is invalid."""
    seed = zlib.crc32(f"{address.key}/{address.frame_index}".encode())
    return _PREFIX.pack(_MAGIC, CACHE_VERSION, zlib.crc32(body, seed))
