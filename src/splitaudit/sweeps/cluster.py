"""Run cells on Ray, with one actor for each slot. If an actor dies, Ray restarts it and retries its cell."""

import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any
from unittest.mock import patch

from splitaudit.common.errors import InputError, get_first_line
from splitaudit.common.extras import require_extra
from splitaudit.common.scratch import create_scratch_directory
from splitaudit.simulation.cache import AuditCache
from splitaudit.sweeps.cell import CellOutput, Task, TextsBySource, run_cell

MAX_TASK_RETRIES = 3
# A weight with its gradient, its optimizer moments and the attacker's copies.
BYTES_PER_WEIGHT = 28
# The interpreter and the captured traffic.
CELL_OVERHEAD_BYTES = 2**30
# A local cluster listens only on loopback, and requires a token even there. Ray reads these on import.
_LOCAL_CLUSTER_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
# With no dashboard, this process only reports usage, and it probes cloud metadata addresses even when that is off.
USAGE_REPORTER = "ray._private.services.start_api_server"
# By default an exiting worker kills its child processes, one of which removes its scratch directory.
_WORKER_ENVIRONMENT = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}
SHUTDOWN_TIMEOUT_SECONDS = 30

Runner = Callable[[list[list[Task]]], Iterator[CellOutput]]
# By the object reference of a running cell: its worker, and the tasks of its group from that cell on.
RunningTasks = dict[Any, tuple[Any, list[Task]]]


class _Worker:
    def __init__(self, working_directory: Path) -> None:
        with suppress(OSError):
            os.chdir(working_directory)
        self._exit_stack = ExitStack()
        self._cache = AuditCache(self._exit_stack.enter_context(create_scratch_directory(None)))

    def remove_scratch_directory(self) -> None:
        self._exit_stack.close()

    def run_task(self, task: Task, keep_checkpoint: bool, text_references: dict[Any, Any]) -> CellOutput:
        """Run a cell. Each object in `text_references` is fetched once for this worker."""
        import ray

        for key, reference in text_references.items():
            self._cache.get_or_compute("texts", key, partial(ray.get, reference))
        return run_cell(task, self._cache, keep_checkpoint)


@contextmanager
def open_ray_runner(
    address: str, texts: TextsBySource, weight_count: int, scratch_directory: Path
) -> Iterator[tuple[Runner, int]]:
    """Yield a runner, and the number of cells that it runs concurrently.

    Args:
        address: `local`, or the address of a running cluster.
        texts: The documents, which are sent to the workers through the object store.
        weight_count: The size of the largest model, which determines how many cells fit in a node's memory.
        scratch_directory: Where a local cluster spills its objects, which contain text.

    Raises:
        InputError: If Ray is not installed, cannot be started or reached, or has no CPU or GPU.
    """
    with _connect_to_ray(address, scratch_directory) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        slot_count, resources = _allocate_slots(nodes, weight_count)
        actor_options = {"max_restarts": -1, "max_task_retries": MAX_TASK_RETRIES, "runtime_env": _WORKER_ENVIRONMENT}
        create_worker = partial(ray.remote(**actor_options, **resources)(_Worker).remote, Path.cwd())
        running: RunningTasks = {}
        try:
            references = {source: ray.put(documents) for source, documents in texts.items()}
            yield partial(_run_task_groups, create_worker, references, slot_count, running), slot_count
        finally:
            for worker, _ in running.values():
                ray.kill(worker)
            ray.wait([*running], num_returns=len(running), timeout=SHUTDOWN_TIMEOUT_SECONDS)


@contextmanager
def _connect_to_ray(address: str, scratch_directory: Path) -> Iterator[Any]:
    """Yield the connected `ray` module. A connection that already exists is reused and left open."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    settings: dict[str, Any] = {"include_dashboard": False, "logging_level": "error", "log_to_driver": False}
    if address == "local":
        is_environment_set = _LOCAL_CLUSTER_ENVIRONMENT.keys() <= os.environ.keys()
        if "ray" in sys.modules and (sys.modules["ray"].is_initialized() or not is_environment_set):
            raise InputError(
                "Ray is already imported, so a local cluster could not be restricted to this machine. Call ray.init "
                "yourself and give ray='auto', or import Ray later."
            )
        os.environ.update(_LOCAL_CLUSTER_ENVIRONMENT)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        settings["object_spilling_directory"] = str(scratch_directory)
    require_extra("ray", "--ray")
    import ray

    owns_connection = not ray.is_initialized()
    if owns_connection:
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            with patch(USAGE_REPORTER, return_value=(None, None)):
                ray.init(address, **settings)
        except (ConnectionError, ValueError, RuntimeError) as error:
            if address == "local":
                raise InputError(f"Cannot start Ray ({get_first_line(error)}). Leave out --ray.") from error
            raise InputError(
                f"Cannot reach Ray at {address} ({get_first_line(error)}). "
                "Give the head's HOST:PORT, or leave out --ray."
            ) from error
        # Ray installs a SIGTERM handler whose output looks like a crash.
        if signal.getsignal(signal.SIGTERM) != sigterm_handler:
            signal.signal(signal.SIGTERM, sigterm_handler)
    try:
        yield ray
    finally:
        if owns_connection:
            ray.shutdown()


def _allocate_slots(nodes: list[dict[str, float]], weight_count: int) -> tuple[int, dict[str, float]]:
    """Return the number of concurrent cells, and the Ray resources of each.

    Each cell gets one GPU if there are any. Otherwise as many cells run as fit in memory, and they divide the cores.
    """
    if gpu_count := int(sum(node.get("GPU", 0) for node in nodes)):
        cores_per_cell = min(node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU"))
        return gpu_count, {"num_gpus": 1, "num_cpus": cores_per_cell}
    cpu_nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    if not cpu_nodes:
        raise InputError("The Ray cluster has no CPU or GPU to run a cell on. Start a worker node first.")
    cell_bytes = BYTES_PER_WEIGHT * weight_count + CELL_OVERHEAD_BYTES
    cores_per_cell = max(ceil(int(node["CPU"]) / max(1, node.get("memory", 0) // cell_bytes)) for node in cpu_nodes)
    return int(sum(node["CPU"] // cores_per_cell for node in cpu_nodes)), {"num_cpus": cores_per_cell}


def _split_task_groups(task_groups: list[list[Task]], slot_count: int) -> list[list[Task]]:
    """Halve the longest group until no slot is idle. Return the groups by descending length."""
    groups = sorted(task_groups, key=len, reverse=True)
    while 0 < len(groups) < slot_count and len(groups[0]) > 1:
        longest = groups.pop(0)
        middle = len(longest) // 2
        groups = sorted([*groups, longest[:middle], longest[middle:]], key=len, reverse=True)
    return groups


def _run_task_groups(
    create_worker: Callable,
    text_references: dict,
    slot_count: int,
    running: RunningTasks,
    task_groups: list[list[Task]],
) -> Iterator[CellOutput]:
    """Yield each cell's output as it finishes. A group runs on one worker, which caches its training run.

    Args:
        running: Updated in place, so that the caller can kill the workers after an interruption.
    """
    import ray

    def submit_first_task(worker: Any, group: list[Task]) -> None:
        running[worker.run_task.remote(group[0], len(group) > 1, text_references)] = (worker, group)

    pending_groups = _split_task_groups(task_groups, slot_count)
    while pending_groups and len(running) < slot_count:
        submit_first_task(create_worker(), pending_groups.pop(0))
    while running:
        (finished_reference,), _ = ray.wait(list(running))
        worker, (task, *remaining_tasks) = running.pop(finished_reference)
        if remaining_tasks:
            pending_groups.insert(0, remaining_tasks)
        is_worker_dead = False
        try:
            output = ray.get(finished_reference)
        except ray.exceptions.RayError as error:
            is_worker_dead = isinstance(error, ray.exceptions.ActorDiedError)
            output = CellOutput.from_error(task, getattr(error, "cause", error))
        # A worker that cannot start would fail every pending cell immediately, so the other workers take them.
        if pending_groups and not (is_worker_dead and running):
            submit_first_task(worker, pending_groups.pop(0))
        else:
            if not is_worker_dead:
                ray.wait([worker.remove_scratch_directory.remote()], timeout=SHUTDOWN_TIMEOUT_SECONDS)
            # This frees its resources for a worker whose node has died.
            ray.kill(worker)
        yield output
