"""Ends the wait for an EngineCore that crashed. vLLM's offline client would wait for its answer forever."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_POLL_SECONDS = 0.5


@contextlib.contextmanager
def watched(engine: Any) -> Iterator[None]:
    """Shuts the engine down on the way out."""
    client, done = engine.engine_core, threading.Event()
    # An engine that runs in this process has neither.
    manager = getattr(getattr(client, "resources", None), "engine_manager", None)
    for process in getattr(manager, "processes", ()):
        threading.Thread(target=_watch, args=(client, process, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        client.shutdown()


def _watch(client: Any, process: Any, done: threading.Event) -> None:
    while process.exitcode is None:
        if done.wait(_POLL_SECONDS):
            return
    error = RuntimeError(f"{process.name} exited with status {process.exitcode}")
    print(error, file=sys.stderr)  # vLLM raises EngineDeadError in its place.
    client.outputs_queue.put(error)
    while client.utility_results:
        client.utility_results.popitem()[1].set_exception(error)
