"""A stamp stands for a graph as this deploy has it. A thread that bears the same one need not be examined."""

import hashlib
import importlib.metadata
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from threadgate.project.graphs import Graphs, with_subgraphs
from threadgate.project.manifest import Manifest
from threadgate.project.policy import Policy
from threadgate.state_migration.field_types import types_of

_NOT_SOURCES = {"site-packages", "dist-packages", "node_modules", "__pycache__"}
_NOT_FILES = {Path("/proc"), Path("/sys"), Path("/dev")}


def stamps_of(graphs: Graphs, policy: Policy, manifest: Manifest) -> dict[str, str]:
    code, stamps = _digest_of_code(manifest), {}
    for graph_id in graphs.ids:
        graph = graphs.fixed(graph_id)
        channels = [sorted(getattr(part, "channels", ())) for part in with_subgraphs(graph)] if graph else []
        rules = policy.graph(graph_id)
        parts = [graph_id, rules.state_version, sorted(rules.questions), channels, graph and types_of(graph), code]
        stamps[graph_id] = hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]
    return stamps


def _digest_of_code(manifest: Manifest) -> str:
    """Hashes the code that could be imported, since a factory or a node may import any of it later.

    State may hold any of its classes, even one that no schema names.
    """
    # `python -m` puts the working directory on the path, and that may be the whole file system.
    not_ours = {Path.cwd(), *(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "scripts"))}
    folders = [*manifest.source_folders(), *({Path(one).resolve() for one in sys.path} - not_ours)]
    digests = set()
    for file in _sources_in(folders):
        with suppress(OSError):  # what cannot be read cannot be imported
            digests.add(hashlib.sha256(file.name.encode(errors="replace") + file.read_bytes()).digest())
    for package in importlib.metadata.distributions():  # RECORD has a hash of each installed file
        digests.add(hashlib.sha256((package.read_text("RECORD") or "").encode()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _sources_in(roots: Iterable[Path]) -> Iterator[Path]:
    seen = set()
    for root in roots:
        for folder, inside, files in os.walk(root, followlinks=True):
            real = Path(folder).resolve()
            if real in seen or real.name in _NOT_SOURCES or real in _NOT_FILES or "pyvenv.cfg" in files:
                inside.clear()
                continue
            seen.add(real)
            inside[:] = [name for name in inside if not name.startswith(".")]
            yield from (real / name for name in files if name.endswith(".py"))
