"""Random access to footage for a viewer: exact frames, and a JPEG proxy that seeks quickly."""

import shutil
import tempfile
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli import media
from otvm_cli.errors import OtvmError
from otvm_cli.media.color import convert_dtype

MAX_PROXY_BYTES = 4 * 2**30
_MAX_FREE_SPACE_FRACTION = 0.1
_JPEG_QUALITY = 90
_RECENT_ITEM_COUNT = 3
_MAX_SKIPPED_ITEMS = 8  # decoding up to this many frames is quicker than a seek


def encode_jpeg(image: NDArray) -> bytes:
    """Encode a gray or RGB image of any dtype as a draft-quality JPEG."""
    return encode_image(image, ".jpg", cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY)


def encode_image(image: NDArray, suffix: str, *parameters: int) -> bytes:
    """Encode a gray or RGB image of any dtype, at 8 bits, in the format of `suffix`."""
    image = convert_dtype(image, np.uint8)
    bgr = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(suffix, bgr, parameters)[1].tobytes()


class SequentialReader[T]:
    """Thread-safe random access to a generator, which stays open for the indices that follow."""

    def __init__(self, open_generator: Callable[[int], Iterator[T]]) -> None:
        """`open_generator(index)` yields the items from `index` on."""
        self._open_generator = open_generator
        self._lock = threading.Lock()
        self._items: Iterator[tuple[int, T]] | None = None
        self._next_index = 0
        self._recent_items: deque[tuple[int, T]] = deque(maxlen=_RECENT_ITEM_COUNT)

    def find_recent(self, index: int) -> T | None:
        return dict(self._recent_items.copy()).get(index)

    def read_item(self, index: int) -> T:
        if (item := self.find_recent(index)) is not None:
            return item
        with self._lock:
            items, self._items = self._items, None  # a generator that raises is not reused
            while (item := self.find_recent(index)) is None:
                if items is None or not 0 <= index - self._next_index <= _MAX_SKIPPED_ITEMS:
                    items = enumerate(self._open_generator(index), index)
                self._recent_items.append(next(items))
                self._next_index = self._recent_items[-1][0] + 1
            self._items = items
            return item

    def close(self) -> None:
        """Release the generator, which closes it."""
        self._items = None


class FrameCache:
    """Thread-safe. A background thread writes the proxy to an unnamed file in `directory`."""

    def __init__(self, source: media.Source, directory: Path) -> None:
        self._source = source
        self._reader = SequentialReader(lambda i: source.read_frames(range(i, len(source))))
        free_bytes = shutil.disk_usage(directory).free
        self._max_proxy_bytes = min(MAX_PROXY_BYTES, free_bytes * _MAX_FREE_SPACE_FRACTION)
        self._proxy_file = tempfile.TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
        self._proxy_offsets = array("Q", [0])
        self._condition = threading.Condition()  # guards the proxy and the two fields below
        self._suspension_count = 0
        self._is_closed = False
        self._proxy_thread = threading.Thread(target=self._write_proxy, name="otvm-proxy")
        self._proxy_thread.daemon = True
        self._proxy_thread.start()

    @property
    def proxy_frame_count(self) -> int:
        return len(self._proxy_offsets) - 1

    @property
    def is_writing_proxy(self) -> bool:
        return self._proxy_thread.is_alive()

    def read_exact(self, index: int) -> media.Frame:
        return self._reader.read_item(index)

    def read_draft(self, index: int) -> media.Frame:
        """Return the frame with JPEG artifacts, if that is quicker than the exact one."""
        if self._reader.find_recent(index) or (jpeg := self._read_proxy(index)) is None:
            return self.read_exact(index)
        rgb = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
        dtype = np.uint8 if self._source.depth == "uint8" else np.float32
        return media.Frame(index, convert_dtype(np.asarray(rgb), dtype))

    def read_jpeg(self, index: int) -> bytes:
        return self._read_proxy(index) or encode_jpeg(self.read_exact(index).rgb)

    @contextmanager
    def suspend_proxy(self) -> Iterator[None]:
        """Keep the proxy thread off the CPU while a user waits for the block."""
        with self._condition:
            self._suspension_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._suspension_count -= 1
                self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._proxy_thread.join()
        self._proxy_file.close()
        self._reader.close()

    def _read_proxy(self, index: int) -> bytes | None:
        with self._condition:
            if index >= self.proxy_frame_count:
                return None
            start, stop = self._proxy_offsets[index : index + 2]
            self._proxy_file.seek(start)
            return self._proxy_file.read(stop - start)

    def _write_proxy(self) -> None:
        # After an error, the later frames are decoded on demand, which reports any damage.
        with suppress(OtvmError, OSError), closing(self._source.read_frames()) as frames:
            for frame in frames:
                jpeg = encode_jpeg(frame.rgb)
                with self._condition:
                    self._condition.wait_for(lambda: self._is_closed or not self._suspension_count)
                    start = self._proxy_offsets[-1]
                    if self._is_closed or start + len(jpeg) > self._max_proxy_bytes:
                        return
                    self._proxy_file.seek(start)
                    if self._proxy_file.write(jpeg) < len(jpeg):  # the disk is full
                        return
                    self._proxy_offsets.append(start + len(jpeg))
