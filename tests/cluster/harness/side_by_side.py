"""Runs scenarios at the same time, since starting pods is dear and much of a scenario is waiting."""

import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future


def side_by_side(scenarios: Mapping[Hashable, Callable[[], object]]) -> Callable[[Hashable], object]:
    """Starts them all, and returns a function that waits for the result of one.

    They are not in a pool, whose threads would keep pytest from exiting after a failure.
    """
    results = {key: Future() for key in scenarios}

    def run(key: Hashable) -> None:
        try:
            results[key].set_result(scenarios[key]())
        except Exception as error:
            results[key].set_exception(error)

    for key in scenarios:
        threading.Thread(target=run, args=[key], daemon=True).start()
    return lambda key: results[key].result()
