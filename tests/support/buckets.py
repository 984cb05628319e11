"""Makes gs://BUCKET/NAME mean a local file, for every library that a run folder goes through."""

import tensorstore
from etils.epath import backend
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint._src.path import gcs_utils


def mock_buckets(monkeypatch, root):
    def local(path):
        return f"{root}/{str(path).removeprefix('gs://')}"

    class Bucket(DirFileSystem):
        def _join(self, path):
            return local(path) if isinstance(path, str) else [*map(local, path)]

        def open(self, path, mode="rb", **options):
            assert "a" not in mode, "an object cannot be appended to"
            return super().open(path, mode, **options)

    files = Bucket(str(root), LocalFileSystem(auto_mkdir=True), skip_instance_cache=True)
    monkeypatch.setattr(type(backend.fsspec_backend), "_get_filesystem", lambda *_: files)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
    monkeypatch.setattr(gcs_utils, "_get_storage_client", None)
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", lambda path: f"file://{local(path)}")
    opening = tensorstore.KvStore.open

    def open_store(spec, **options):
        if isinstance(spec, str) and spec.startswith("gs://"):
            spec = f"file://{local(spec)}"
        assert "gs://" not in str(spec)
        return opening(spec, **options)

    monkeypatch.setattr(tensorstore.KvStore, "open", staticmethod(open_store))
