"""Run a batch on this machine, with one worker process for each device."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from queue import SimpleQueue

from otvm_cli.batching.listener_proxy import ListenerEvent, ListenerProxy
from otvm_cli.batching.tasks import Outcome, Task
from otvm_cli.batching.worker import Worker, WorkerExitError
from otvm_cli.config import Listener
from otvm_cli.pipeline.model import Model, ModelSpec

Operation = Callable[[Task, Model, Listener], Outcome]


def run_in_worker(worker: Worker, operation: Operation, task: Task, listener: Listener) -> Outcome:
    try:
        return worker.call(partial(operation, task), listener)
    except WorkerExitError as error:
        return task.create_failure(str(error))


def run_on_devices(
    tasks: Sequence[Task], model: Model, listener: Listener
) -> Generator[Outcome, None, None]:
    """Yield outcomes in order of completion. `listener` is called on this thread."""
    pending = deque(tasks)
    messages: SimpleQueue[ListenerEvent | Outcome | Future] = SimpleQueue()

    def run_pending(worker: Worker) -> None:
        with closing(worker), suppress(IndexError):  # `pending` is empty
            while True:
                proxy = ListenerProxy(messages.put)
                messages.put(run_in_worker(worker, Task.run, pending.popleft(), proxy))

    with ExitStack() as stack:
        workers = _create_workers(model, len(tasks), stack)
        pool = stack.enter_context(ThreadPoolExecutor(len(workers), "otvm-batch"))
        for worker in workers:
            stack.callback(worker.cancel)
            pool.submit(run_pending, worker).add_done_callback(messages.put)
        running_count = len(workers)
        while running_count:
            message = messages.get()
            if isinstance(message, ListenerEvent):
                message.dispatch(listener)
            elif isinstance(message, Outcome):
                yield message
            else:
                message.result()
                running_count -= 1


def check_in_worker(
    tasks: Sequence[Task], spec: ModelSpec, listener: Listener
) -> Generator[Outcome, None, None]:
    with closing(Worker(spec)) as worker:
        yield from (run_in_worker(worker, Task.check, task, listener) for task in tasks)


def run_in_process(
    tasks: Sequence[Task], operation: Operation, model: Model, listener: Listener
) -> Generator[Outcome, None, None]:
    """Use a model that is in this process's memory, on each clip that a worker can decode."""
    listener_errors: list[Exception] = []

    def dispatch_event(event: ListenerEvent) -> None:
        try:
            event.dispatch(listener)
        except Exception as error:
            listener_errors.append(error)
            raise

    with closing(Worker(ModelSpec("default", "cpu", "auto"))) as worker:  # it loads no model
        for task in tasks:
            outcome = run_in_worker(worker, Task.decode, task, listener)
            if not outcome.error:
                outcome = operation(task, model, ListenerProxy(dispatch_event))
            if listener_errors:  # it cancels the batch, and not only this clip
                raise listener_errors[0]
            yield outcome


def _create_workers(model: Model, max_count: int, stack: ExitStack) -> list[Worker]:
    """Return a worker for each listed device or, for "auto", for each CUDA device."""
    spec = model.spec
    assert spec
    devices = spec.device.split(",")
    first = stack.enter_context(closing(Worker(spec._replace(device=devices[0]))))
    if devices == ["auto"] and max_count > 1:  # "auto" selects cuda:0 if it exists
        devices += [f"cuda:{index}" for index in range(1, first.call(_count_gpus, Listener()))]
    others = [Worker(spec._replace(device=device)) for device in devices[1:max_count]]
    if others:
        model.weights.fetch()  # so that the workers do not all download it
    return [first, *others]


def _count_gpus(model: Model, listener: Listener) -> int:
    import torch

    return torch.cuda.device_count()
