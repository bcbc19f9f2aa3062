import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext

import pytest

from otvm_cli.pipeline.queues import read_ahead, write_in_parallel


def test_read_ahead_is_bounded_by_depth():
    produced, is_full = [], threading.Event()

    def generate_numbers():
        for number in range(1, 100):
            produced.append(number)
            if number == 4:
                is_full.set()
            yield number

    with read_ahead(generate_numbers(), 3, nullcontext) as items:
        assert next(items) == 1 and is_full.wait(30)
    assert produced == [1, 2, 3, 4]


@pytest.mark.parametrize("failing_stage", ["enter", 0, 9, "exit"])
def test_writer_exception_reaches_the_caller_within_depth_items(failing_stage):
    def run_stage(stage):
        if stage == failing_stage:
            raise OSError(stage)

    @contextmanager
    def open_failing_writer():
        run_stage("enter")
        yield run_stage
        run_stage("exit")

    written = []
    writers = [nullcontext(written.append), open_failing_writer()]
    with (
        pytest.raises(OSError, match=str(failing_stage)),
        write_in_parallel(writers, 2, nullcontext) as write_item,
    ):
        for number in range(10):
            write_item(number)
    assert len(written) <= 3 or failing_stage in (9, "exit")


def test_caller_exception_cancels_open_writers():
    is_open, exceptions = threading.Event(), []

    @contextmanager
    def open_writer():
        is_open.set()
        try:
            yield print
        except CancelledError as error:
            exceptions.append(error)

    with pytest.raises(KeyError), write_in_parallel([open_writer()], 2, nullcontext):
        assert is_open.wait(30)
        raise KeyError
    assert len(exceptions) == 1
