"""Keeps a request's `config.metadata`, `tags` and `run_name` out of its run's events, which all readers share.

The metadata of its assistant and thread stays out too. The one may be private, and both would repeat with each token.
"""

from typing import Any

from threadgate.project.invocation import GraphRequest


class PrivateConfig:
    def __init__(self, request: GraphRequest) -> None:
        # LangChain copies the value named `model` into the metadata.
        values = request.values | request.headers
        copied = {"model": values["model"]} if "model" in values else {}
        given = copied | request.all_labels() | request.options().get("metadata", {})
        # A run's own `metadata` is public, and wins over its config's.
        public = request.public_metadata()
        self._metadata = {key: value for key, value in given.items() if key not in public}
        self._tags = request.config.get("tags", ())
        self._graph_id, self._run_name = request.graph_id, request.config.get("run_name")

    def removed_from(self, labels: dict[str, Any]) -> dict[str, Any]:
        """A message's or a task's metadata, which also holds its tags. What the graph itself has set stays."""
        if not (self._metadata or self._tags):
            return labels
        public = {key: value for key, value in labels.items() if (key, value) not in self._metadata.items()}
        return self._without_tags(public)

    def removed_from_event(self, event: dict[str, Any]) -> dict[str, Any]:
        """An event of the modes `events` and `tasks`, or the payload of one of `debug`."""
        if self._run_name and event.get("name") == self._run_name and event.get("parent_ids") == []:
            event = event | {"name": self._graph_id}
        if "metadata" not in event:
            return event
        return self._without_tags(event | {"metadata": self.removed_from(event["metadata"])})

    def _without_tags(self, holder: dict[str, Any]) -> dict[str, Any]:
        if not (self._tags and isinstance(holder.get("tags"), list)):
            return holder
        return holder | {"tags": [tag for tag in holder["tags"] if tag not in self._tags]}
