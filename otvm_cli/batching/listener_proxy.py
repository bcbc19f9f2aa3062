"""Forward a Listener's calls as picklable events."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from otvm_cli.config import Listener


class ListenerEvent(NamedTuple):
    method_name: str
    arguments: tuple[Any, ...]

    def dispatch(self, listener: Listener) -> None:
        getattr(listener, self.method_name)(*self.arguments)


class ListenerProxy(Listener):
    """Passes each call of a Listener method to `send`."""

    def __init__(self, send: Callable[[ListenerEvent], None]) -> None:
        def forward_call(method_name: str, *arguments: Any) -> None:
            send(ListenerEvent(method_name, arguments))

        for name in vars(Listener):
            if not name.startswith("_"):
                setattr(self, name, partial(forward_call, name))
