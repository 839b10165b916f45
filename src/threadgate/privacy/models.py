"""The responses of the erasure routes."""

from pydantic import BaseModel


class Pruned(BaseModel):
    pruned_count: int


class Deleted(BaseModel):
    deleted_count: int
