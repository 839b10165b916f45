"""The registry of the gateway's own metrics. It is in this low layer so that any code can count a fault."""

import os

from prometheus_client import CollectorRegistry

# Not the default registry: a project's own metrics may name its customers, and /metrics is public.
REGISTRY = CollectorRegistry()
FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
# Read on import, when prometheus_client reads it: a project's .env comes too late for it.
SHARED_FOLDER = os.environ.get(FOLDER_VARIABLE)
