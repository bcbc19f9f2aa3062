"""Run a batch on the workers of a Dask scheduler, which must all see the same storage."""

import threading
import time
import uuid
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from otvm_cli.batching.listener_proxy import ListenerEvent, ListenerProxy
from otvm_cli.batching.process_executor import run_in_worker
from otvm_cli.batching.tasks import Outcome, Task
from otvm_cli.batching.worker import Worker
from otvm_cli.config import Listener
from otvm_cli.errors import OtvmError
from otvm_cli.pipeline.model import Model, ModelSpec

try:
    import distributed
except ImportError as error:
    raise OtvmError("--scheduler needs Dask: pip install 'otvm[dask]'.") from error

_PROGRESS_INTERVAL = 0.25  # seconds between frame counts that pass through the scheduler
_worker_lock = threading.Lock()  # a Dask worker runs one clip at a time, whatever its thread count
_workers: dict[tuple[ModelSpec, str], Worker] = {}  # at most one


def run_on_cluster(
    tasks: Sequence[Task], model: Model, address: str, listener: Listener
) -> Generator[Outcome, None, None]:
    """Yield outcomes in order of completion. If a Dask worker dies, another resumes its clip."""
    topic = f"otvm-{uuid.uuid4().hex}"
    pending_names = {task.clip.name for task in tasks}

    def handle_event(record: tuple[float, Sequence[Any]]) -> None:
        _, (clip_name, *event) = record
        if clip_name in pending_names:  # an event can arrive after its clip's outcome
            ListenerEvent(*event).dispatch(listener)

    with _connect_client(address) as client:
        if not client.nthreads():
            listener.note(address, "Waiting for a worker to join.")
        client.subscribe_topic(topic, handle_event)
        futures = {
            client.submit(_run_task, task, model.spec, model.fingerprint, topic, pure=False): task
            for task in tasks
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            pending_names.discard(futures[future].clip.name)
            yield _get_outcome(future, futures[future])


def _connect_client(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OtvmError(
            f"Cannot connect to a Dask scheduler at {address}. Check that it is running, and that "
            "the address has the form tcp://HOST:8786."
        ) from error


def _get_outcome(future: Any, task: Task) -> Outcome:
    try:
        outcome: Outcome = future.result()
    except distributed.KilledWorker:
        return task.create_failure("Every Dask worker that ran it died, perhaps out of memory.")
    except CancelledError:
        return task.create_failure("The scheduler disconnected. Run the same command to resume.")
    except Exception as error:
        return task.create_failure(f"The Dask worker could not run it: {error}")
    return outcome


def _run_task(task: Task, spec: ModelSpec, fingerprint: str, topic: str) -> Outcome:
    dask_worker = distributed.get_worker()
    key = dask_worker.get_current_task()
    next_progress_time = 0.0

    def send_event(event: ListenerEvent) -> None:
        nonlocal next_progress_time
        # Dask cannot interrupt a running task. It only marks it when its client disconnects.
        if dask_worker.state.tasks[key].state == "cancelled":
            raise OtvmError("The batch was cancelled.")
        if event.method_name == "advance":
            _, done, total = event.arguments
            if time.monotonic() < next_progress_time and done < total:
                return
            next_progress_time = time.monotonic() + _PROGRESS_INTERVAL
        dask_worker.log_event(topic, (task.clip.name, *event))

    with _worker_lock:
        worker = _get_worker(spec, fingerprint)
        return run_in_worker(worker, Task.run, task, ListenerProxy(send_event))


def _get_worker(spec: ModelSpec, fingerprint: str) -> Worker:
    """Return this Dask worker's subprocess.

    A clip that crashed the Dask worker itself would be retried on the others, and crash them too.
    """
    if (spec, fingerprint) not in _workers:
        if (model := Model(*spec)).fingerprint != fingerprint:
            raise OtvmError(f"its weights {model.name} differ from this machine's.")
        while _workers:
            _workers.popitem()[1].close()
        _workers[spec, fingerprint] = Worker(spec)
    return _workers[spec, fingerprint]
