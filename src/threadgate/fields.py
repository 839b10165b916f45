"""Building blocks of request models and configuration files."""

import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    ValidationError,
    model_validator,
)
from pydantic_core import core_schema

from threadgate.errors import InvalidRequest

_MOST_ERRORS = 100
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


def _without_nul(value: Any) -> Any:
    """PostgreSQL's text and jsonb cannot hold NUL."""
    if isinstance(value, str):
        if "\x00" in value:
            raise ValueError("must not contain a NUL character")
    elif isinstance(value, dict):
        for key, item in value.items():
            _without_nul(key)
            _without_nul(item)
    elif isinstance(value, list):
        for item in value:
            _without_nul(item)
    return value


Name = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_without_nul)]
Text = Annotated[str, Field(max_length=4096), AfterValidator(_without_nul)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_without_nul)]
Offset = Annotated[int, Field(ge=0, lt=2**31)]
Limit = Annotated[int, Field(ge=1)]
# For what a client adds to one step. LangGraph applies a step's writes without yielding, in quadratic time.
ONE_STEP = Field(max_length=100)


def _stop_at_first_error(schema: Any) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    for part in schema if isinstance(schema, list | tuple) else ():
        _stop_at_first_error(part)


class BoundedModel(BaseModel):
    """Makes few errors whatever it is given. Pydantic would make one, of over a kilobyte, for each wrong item."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> core_schema.CoreSchema:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _few_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and len(data) > _MOST_ERRORS and cls.model_config.get("extra") == "forbid":
            raise ValueError(f"{min(data.keys() - cls.model_fields.keys())[:80]}: unknown key")
        return data


def refuse_nulls(data: Mapping[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        if key in data and data[key] is None:
            raise ValueError(f"{key}: must not be null. Give a value, or leave the key out")


class RequestModel(BoundedModel):
    """The SDKs send null for "not given", and keys that this server has no use for."""

    # Keys without which the request destroys more. A null there may be a variable that its sender failed to set.
    never_null: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            refuse_nulls(data, cls.never_null)
            refused = data.keys() - cls.model_fields.keys() if cls.model_config.get("extra") == "forbid" else ()
            return {key: value for key, value in data.items() if value is not None or key in refused}
        return data


class StrictRequest(RequestModel):
    """A filter, or a request that destroys something. A misspelt key would widen it, so an unknown one is refused."""

    model_config = ConfigDict(extra="forbid")


def has_empty_part(value: Any) -> bool:
    """Whether a filter is, or holds, an empty list or object. Every list or object contains that."""
    if isinstance(value, dict | list):
        return not value or any(map(has_empty_part, value.values() if isinstance(value, dict) else value))
    return False


def field_of(model: type[BaseModel], *others: str) -> GetPydanticSchema:
    """Makes an `Annotated[str, ...]` act as a `Literal` of the model's field names and `others`."""
    return GetPydanticSchema(lambda _type, _handler: core_schema.literal_schema([*model.model_fields, *others]))


def canonical_uuid(text: str) -> str | None:
    if not _UUID.fullmatch(text):
        return None
    return text.lower() if len(text) == 36 else str(uuid.UUID(text))


def require_uuid(field: str, text: str) -> str:
    canonical = canonical_uuid(text)
    if canonical is None:
        raise InvalidRequest(f"{field} must be a UUID.")
    return canonical


def check_size(field: str, value: Any, limit: int) -> None:
    if value and len(orjson.dumps(value)) > limit:
        raise InvalidRequest(f"{field} is over the limit of {limit} bytes.")


def errors_of(error: ValidationError, *location: str) -> Sequence[Mapping[str, Any]]:
    """The errors of a project's own model. If there are too many to list, one error at `location` counts them."""
    if error.error_count() > _MOST_ERRORS:
        return [{"type": "too_many", "loc": location, "msg": f"{error.error_count()} values do not fit"}]
    return error.errors()


def describe(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's errors as one sentence. Values are left out: they may be secrets or a user's words."""
    parts = []
    for error in list(errors)[:5]:
        field = ".".join(str(part)[:80] for part in error["loc"])
        message = "unknown key" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
        parts.append(f"{field}: {message}" if field else message)
    return "; ".join(parts)
