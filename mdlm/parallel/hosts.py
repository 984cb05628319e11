"""Multi-host jobs. Every process runs the same program, and only the first prints and writes."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from mdlm.core.errors import InputError, describe, explained

CLUSTERS = {"tpu": None, "slurm": "slurm"}  # JAX's detection methods. It has two for TPUs.


class Launch(NamedTuple):
    """How the processes find each other: through `cluster`, or the flags named like the fields."""

    cluster: str = ""
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    peer_timeout: int = 60


def is_first() -> bool:
    """Returns whether this is host 0. TPU pods number hosts even without `jax.distributed`."""
    return jax.process_index() == 0


@contextlib.contextmanager
def joined(launch: Launch, preemptible: bool = False) -> Iterator[None]:
    """Starts JAX, joins the multi-host job if there is one, and silences all hosts but the first.

    A `preemptible` job is one that saves checkpoints. It lets JAX's preemption service handle
    SIGTERM.
    """
    if options := _options(launch):
        jax.config.update("jax_enable_preemption_service", preemptible)
        where = launch.coordinator or f"mesh.cluster={launch.cluster}"
        fix = "start all processes there, or give --coordinator, --num_processes and --process_id"
        with explained(f"cannot join the job at {where}", fix, ValueError, RuntimeError):
            jax.distributed.initialize(heartbeat_timeout_seconds=launch.peer_timeout, **options)
    if jax.process_count() == 1:
        yield
        return
    if preemptible and not jax.distributed.is_initialized():  # Orbax needs it in order to save.
        raise InputError(
            f"this is one of {jax.process_count()} hosts of a TPU pod, which cannot save a "
            "checkpoint unless they form one job; add --config.mesh.cluster=tpu on every host"
        )
    with contextlib.ExitStack() as stack:
        if not is_first():
            nowhere = stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not any(word in str(error) for word in ("Gloo", "NCCL", "UNAVAILABLE")):
                raise
            raise InputError(
                f"another process of the job is gone ({describe(error)[:160]}); "
                "start all of them again"
            ) from error


def _options(launch: Launch) -> dict[str, Any] | None:
    cluster, address, count, number, _ = launch
    if cluster not in ("", *CLUSTERS):
        raise InputError(f"mesh.cluster is {cluster!r}; set it to {' or '.join(CLUSTERS)}")
    if address is None and count is None and number is None:
        return {"cluster_detection_method": CLUSTERS[cluster]} if cluster else None
    if address is None or count is None or number is None:
        raise InputError("--coordinator, --num_processes and --process_id go together; give all")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator is {address!r}; write process 0's HOST:PORT")
    if not 0 <= number < count:
        raise InputError(f"--process_id is {number}; number the processes from 0 to {count - 1}")
    # Without the extra options, JAX would still detect a cluster and listen on every interface.
    return {
        "coordinator_address": address,
        "coordinator_bind_address": os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address),
        "num_processes": count,
        "process_id": number,
        "cluster_detection_method": "deactivate",
    }


def from_first(ask: Callable[[], Any]) -> Any:
    """Calls `ask` on the first host, and broadcasts its result (as JSON) or its `InputError`."""
    if jax.process_count() == 1:
        return ask()
    message = np.zeros(0, np.uint8)
    if is_first():
        try:
            answer = {"value": ask()}
        except InputError as error:
            answer = {"error": str(error)}
        message = np.frombuffer(json.dumps(answer).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(message.size)))
    # Padding to a power of two keeps the number of compiled shapes small.
    padded = np.pad(message, (0, max(1 << size.bit_length(), 1024) - message.size))
    answer = json.loads(
        multihost_utils.broadcast_one_to_all(padded).astype(np.uint8)[:size].tobytes()
    )
    if "error" in answer:
        raise InputError(answer["error"])
    return answer["value"]


def agree(value: Any) -> bool:
    """Returns whether all hosts have the same JSON-serializable `value`."""
    if jax.process_count() == 1:
        return True
    same = from_first(lambda: json.dumps(value)) == json.dumps(value)
    return bool(multihost_utils.process_allgather(np.bool_(same)).all())


def share(folder: str | None) -> bool:
    """Returns whether `folder` is the same directory on every host, as on a shared file system."""
    with contextlib.ExitStack() as stack:

        def leave_mark() -> str | None:
            with contextlib.suppress(OSError):
                if folder:
                    Path(folder).mkdir(parents=True, exist_ok=True)
                    return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder))).name
            return None

        mark = from_first(leave_mark)
        found = bool(folder and mark and os.access(Path(folder, mark), os.F_OK))
        return agree(found) and found
