"""A stamp stands for a graph as this deploy has it. A thread that bears the same one need not be examined."""

import hashlib
import sys
from pathlib import Path

from threadgate.project.graphs import Graphs, with_subgraphs
from threadgate.project.manifest import Manifest
from threadgate.project.policy import Policy


def stamps_of(graphs: Graphs, policy: Policy, manifest: Manifest) -> dict[str, str]:
    sources, stamps = _digest_of_sources(manifest.source_folders()), {}
    for graph_id in graphs.ids:
        graph = graphs.fixed(graph_id)
        parts = with_subgraphs(graph) if graph else []
        channels = [sorted(getattr(part, "channels", ())) for part in parts]
        text = repr([graph_id, policy.graph(graph_id).state_version, channels, sources])
        stamps[graph_id] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return stamps


def _digest_of_sources(folders: list[Path]) -> str:
    """Hashes the project's sources, because state may hold any of its classes, even one that no schema names."""
    digest, roots = hashlib.sha256(), tuple(f"{folder}/" for folder in folders)
    for name in sorted(sys.modules):
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(roots) and "site-packages" not in file and Path(file).is_file():
            digest.update(Path(file).read_bytes())
    return digest.hexdigest()
