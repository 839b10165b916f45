"""The query of a thread's event stream."""

from typing import Any, Literal

from pydantic import Field, field_validator

from threadgate.fields import RequestModel

FeedMode = Literal["run_modes", "lifecycle", "state_update"]


class ThreadStreamQuery(RequestModel):
    stream_modes: list[FeedMode] = Field(default_factory=list)
    stream_mode: list[FeedMode] = Field(default_factory=list, description="The Python SDK's name for `stream_modes`.")

    @field_validator("stream_modes", "stream_mode", mode="before")
    @classmethod
    def _split(cls, given: list[str]) -> Any:
        """Accepts the modes repeated, separated by commas, or as a JSON array."""
        return [name.strip('[]" ') for names in given for name in names.split(",")]
