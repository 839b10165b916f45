"""One JSON object per line, each with the ids of whoever caused it."""

from threadgate.logs.ids import Ids, current_ids, working_for
from threadgate.logs.output import capture_all_output, log

__all__ = ["Ids", "capture_all_output", "current_ids", "log", "working_for"]
