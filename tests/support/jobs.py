"""The real commands in real processes, forked from one that has done the imports."""

import atexit
import functools
import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["mdlm.training.loop", "mdlm.training.dry_run", "mdlm.eval.score"])
_MODULES = {"train": "mdlm.cli.train", "sample": "mdlm.cli.sample", "eval": "mdlm.eval.cli"}


def _child(command, flags, devices, folder, environment, prepare):
    import jax

    os.environ.update(environment)
    for number, name in [(1, "out"), (2, "err")]:
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), number)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if prepare:
        prepare()
    try:
        main = importlib.import_module(_MODULES[command]).main if command in _MODULES else command
        main(flags)
    finally:
        sys.stdout.flush()
        atexit._run_exitfuncs()  # JAX takes leave of its peers there.


class Job:
    """`command` is train, sample, eval, or a function of the flags. `prepare` runs before it."""

    def __init__(self, command, *flags, devices=1, environment=(), prepare=None):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        self._out.touch(), self._err.touch()
        environment_of_job = self._folder.name, os.environ | dict(environment), prepare
        arguments = command, [*map(str, flags)], devices, *environment_of_job
        self.process = _CONTEXT.Process(target=_child, args=arguments, daemon=True)
        self.process.start()

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def status(self, timeout=400):
        self.process.join(timeout)
        status = self.process.exitcode
        self.process.kill()
        assert status is not None, f"still running: {self.err}"
        return status

    def done(self):
        assert self.status() == 0, self.err
        return self.out

    def until(self, holds, timeout=300):
        """Waits while it runs."""
        end = time.monotonic() + timeout
        while not holds():
            assert self.process.is_alive() and time.monotonic() < end, self.err
            time.sleep(0.002)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def by_hand(address, number):
    return f"--coordinator={address}", "--num_processes=2", f"--process_id={number}"


def two_hosts(command, *flags, **options):
    address = free_address()
    return [Job(command, *flags, *by_hand(address, number), **options) for number in (0, 1)]


def _form_pod(address, number):
    """As the TPU runtime does: JAX sees every host, and `jax.distributed` is not initialized."""
    import jax
    from jax._src.distributed import global_state

    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    jax.devices()
    atexit.register(setattr, global_state, "client", global_state.client)
    global_state.client = None


def two_pod_hosts(command, *flags):
    address = free_address()
    pod = [functools.partial(_form_pod, address, number) for number in (0, 1)]
    return [
        Job(command, *(str(flag).format(host=number) for flag in flags), prepare=pod[number])
        for number in (0, 1)
    ]


def compile_in_a_job(argv):
    """A command that compiles one program, with the compile cache in `--cache` or without one."""
    import jax

    from mdlm.cli.common import Parser, add_job_flags, job

    add_job_flags(parser := Parser())
    parser.add_argument("--cache")
    flags = parser.parse_args(argv)
    jax.config.update("jax_compilation_cache_dir", flags.cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with job(flags, ""):
        jax.jit(lambda x: x + 1)(0)
