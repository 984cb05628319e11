"""Device meshes, array placement, memory estimates and multi-host jobs."""
