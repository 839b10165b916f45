"""The responses of the erasure routes."""

from pydantic import BaseModel

from threadgate.fields import StrictRequest


class ExportFilter(StrictRequest):
    """It has no keys. Whoever sends one expects less than everything."""


class Pruned(BaseModel):
    pruned_count: int


class Deleted(BaseModel):
    deleted_count: int
