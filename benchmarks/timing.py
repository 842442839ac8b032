"""Wall-clock timing."""

import time


def time_call(function, *arguments):
    """Return the seconds that `function(*arguments)` takes."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time
