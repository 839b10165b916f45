"""Finds what "./file.py:name" or "package.module:name" points to."""

import functools
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from threadgate.errors import StartupError
from threadgate.langgraph_adapter.sdk_client import serve_clients_in_process
from threadgate.langgraph_adapter.server_cache import serve_cache_in_process
from threadgate.project.manifest import Manifest


def import_target(manifest: Manifest, target: str, purpose: str) -> Any:
    serve_clients_in_process()
    serve_cache_in_process()
    source, _, name = target.strip().replace("\\", "/").rpartition(":")
    if not source or not name:
        raise StartupError(f'{purpose}: write {target!r} as "./file.py:name" or "package.module:name".')
    is_file = "/" in source or source.endswith(".py")
    file = (manifest.folder / source).resolve()
    if is_file and not (file.is_file() and file.suffix == ".py"):
        raise StartupError(f"{purpose}: {file} is not a Python file.")
    try:
        module = _import_file(file, manifest) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # a script may call sys.exit() or parse arguments on import
        raise StartupError(f"{purpose}: importing {source} failed with {type(error).__name__}: {error}") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise StartupError(f"{purpose}: {source} defines no `{name}`.") from None


def _import_file(file: Path, manifest: Manifest) -> ModuleType:
    """Import under the name that the project's own imports use: stored state refers to classes by that name."""
    root = file.parent
    while (root / "__init__.py").exists() and root not in manifest.source_folders():
        root = root.parent
    if root == file.parent:
        containing = [folder for folder in manifest.source_folders() if file.is_relative_to(folder)]
        root = max(containing, key=lambda folder: len(folder.parts), default=root)
    if str(root) not in sys.path:
        sys.path.append(str(root))
    parts = file.relative_to(root).with_suffix("").parts
    name = ".".join(parts[:-1] if parts[-1] == "__init__" else parts)
    try:
        spec = None if any("." in part for part in parts) else importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not name.startswith(error.name or ""):
            raise
        spec = None
    if spec and spec.origin and Path(spec.origin).resolve() == file:
        return importlib.import_module(name)
    # Another module has that name, or the path cannot be one.
    name = "project_" + re.sub(r"\W", "_", os.path.relpath(file, manifest.folder))
    if name not in sys.modules or sys.modules[name].__file__ != str(file):
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
