"""Paths for run folders, on a file system or in a cloud bucket, and for the cache."""

import os
from pathlib import Path
from typing import TypeAlias

from etils import epath

from mdlm.core.errors import InputError
from mdlm.core.plugins import optional_module

Location: TypeAlias = Path | epath.Path


def cache_folder() -> Path:
    return Path(os.environ.get("MDLM_CACHE") or Path.home() / ".cache/mdlm")


def in_bucket(path: str | Location) -> bool:
    return "://" in str(path)


def location(path: str | Location) -> Location:
    if not in_bucket(path):
        return Path(path)
    if not str(path).startswith("gs://"):
        raise InputError(f"Orbax cannot save safely to {path}; use gs:// or a mounted folder")
    optional_module("gcsfs", extra="gcs")
    return epath.Path(path)
