"""Errors, paths, atomic writes, plugins and reading configs."""
