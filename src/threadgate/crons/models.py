"""The requests and responses of the cron routes, and when a schedule is due."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from threadgate.fields import BoundedModel, JsonObject, Limit, Name, Offset, RequestModel, StrictRequest, field_of
from threadgate.runs.models import RunRequest


def _five_fields(schedule: str) -> str:
    if len(schedule.split()) != 5:
        raise ValueError("must have five fields: minute, hour, day of month, month and day of week")
    try:
        next(CronSim(schedule, datetime.now(UTC)))
    except CronSimError as error:
        raise ValueError(str(error).lower()) from None
    except StopIteration, ValueError:
        raise ValueError("is never due") from None
    return schedule


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError("must be an IANA time zone, such as Europe/Oslo") from None
    return name


def _in_utc(moment: datetime) -> datetime:
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    # Those years in any zone. The instant is judged, so that what is stored passes again when it is read.
    if not datetime(1970, 12, 31, tzinfo=UTC) < moment < datetime(9999, 1, 2, tzinfo=UTC):
        raise ValueError("must be between the years 1971 and 9998")
    return moment.astimezone(UTC)


class Timing(RequestModel):
    schedule: Annotated[Name, AfterValidator(_five_fields)]
    timezone: Annotated[Name, AfterValidator(_known_zone)] | None = None
    end_time: Annotated[datetime, AfterValidator(_in_utc)] | None = None
    enabled: bool = True

    def first_after(self, moment: datetime) -> datetime | None:
        times = CronSim(self.schedule, moment.astimezone(ZoneInfo(self.timezone or "UTC")))
        # In the hour that a clock change repeats, CronSim may answer with a time of the first pass, which is over.
        due = next((one for one in times if one.astimezone(UTC) > moment), None)
        return due if due and not (self.end_time and due > self.end_time) else None


class CronRequest(RunRequest, Timing):
    on_run_completed: Literal["delete", "keep"] = "delete"

    def payload(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude={*Timing.model_fields, "metadata"})

    def run_request(self, cron_id: str) -> RunRequest:
        return self.model_copy(
            update={
                "metadata": self.metadata | {"cron_id": cron_id},
                "on_completion": self.on_run_completed,
                "stream_mode": self.stream_mode or ["values"],
                "if_not_exists": "reject",
            }
        )


class CronPatch(BoundedModel):
    """Any fields of a new cron. `metadata` is merged, and a null `end_time` removes it."""

    model_config = ConfigDict(extra="allow")

    metadata: JsonObject | None = None


class CronFilter(StrictRequest):
    assistant_id: Name | None = None
    thread_id: Name | None = None
    enabled: bool | None = None
    metadata: JsonObject = Field(default_factory=dict)


class Cron(BaseModel):
    cron_id: str
    assistant_id: str
    thread_id: str | None
    user_id: str
    schedule: str
    timezone: str | None
    end_time: datetime | None
    enabled: bool
    on_run_completed: Literal["delete", "keep"] | None
    payload: dict[str, Any]
    metadata: dict[str, Any]
    next_run_date: datetime | None
    last_error: str | None
    created_at: datetime
    updated_at: datetime


# The SDK may also ask for `now`, the server's time.
CronField = Annotated[str, field_of(Cron, "now")]


class CronSearch(CronFilter):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal[
        "cron_id", "assistant_id", "thread_id", "created_at", "updated_at", "next_run_date", "end_time"
    ] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[CronField] | None = None
