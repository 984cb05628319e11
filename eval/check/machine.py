"""Describes the machine for a report that will be made public, and removes what is private."""

import contextlib
import getpass
import os
import platform
import re
from importlib import metadata

import jax

from mdlm.core.config import complete
from mdlm.eval.bench.setup import without_weights
from mdlm.eval.bench.timing import CORES, Result
from mdlm.eval.provenance import provenance

_PACKAGES = re.compile(
    r"numpy|optax|orbax-checkpoint|grain|tokamax|libtpu|jax-(cuda|rocm).*|nvidia-(cudnn|nccl).*"
)
_VARIABLES = "XLA_FLAGS", "JAX_PLATFORMS", "JAX_DEFAULT_MATMUL_PRECISION", "MDLM_ATTENTION"
_PATH_START = r"(?:\w+://|[A-Za-z]:\\|~?/|\.\.?/)"


def describe_machine() -> Result:
    device = jax.local_devices()[0]
    report = provenance(without_weights(complete({}), 258))
    for package in metadata.distributions():
        if _PACKAGES.fullmatch(name := (package.name or "").lower().replace("_", "-")):
            report["versions"].setdefault(name, package.version)
    return report | {
        "backend": device.platform,
        "runtime": redact(" ".join(device.client.platform_version.split())),
        "devices": jax.device_count(),
        "device_memory_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": CORES,
        "environment": {
            name: redact(os.environ[name]) for name in _VARIABLES if name in os.environ
        },
    }


def redact(text: str) -> str:
    """Replaces paths, URLs, IPv4 addresses and this machine's user and host names."""
    text = re.sub(rf"""(['"]){_PATH_START}.*?\1""", "<path>", text)  # These may have spaces.
    text = re.sub(rf"(?<![\w/)]){_PATH_START}[^\s,;)]+", "<path>", text)
    text = re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b", "<address>", text)
    names = [(platform.node(), "<host>"), (platform.node().partition(".")[0], "<host>")]
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.append((getpass.getuser(), "<user>"))
    for name, placeholder in names:
        if name:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", placeholder, text, flags=re.I)
    return text
