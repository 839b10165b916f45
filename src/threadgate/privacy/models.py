"""The responses of the erasure routes."""

from pydantic import BaseModel

from threadgate.fields import StrictRequest


class ExportFilter(StrictRequest):
    """Refuses every query parameter: an export cannot be filtered, and must not ignore a filter."""


class Pruned(BaseModel):
    pruned_count: int


class Deleted(BaseModel):
    deleted_count: int
