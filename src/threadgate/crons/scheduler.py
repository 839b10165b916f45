"""Fires due crons. The statement that accepts the run also moves the cron on, so each firing happens once."""

import asyncio
import dataclasses
import secrets
from datetime import timedelta

from pydantic import ValidationError

from threadgate.auth.blocks import BlockList
from threadgate.auth.caller import Caller
from threadgate.auth.user import private_fields
from threadgate.crons.models import CronRequest, Timing
from threadgate.crons.records import COLUMNS, request_fields
from threadgate.db.pool import Database, Row
from threadgate.errors import GatewayError, InvalidRequest, Unavailable
from threadgate.fields import describe
from threadgate.logs import Ids, log
from threadgate.project.graphs import Graphs
from threadgate.runs.admission import CronFiring
from threadgate.runs.submission import RunSubmitter

# When a cron is tried again if its schedule cannot be read, as after its time zone has left the system.
_RETRY_UNREADABLE = timedelta(minutes=10)


class Scheduler:
    def __init__(self, db: Database, graphs: Graphs, blocks: BlockList, submitter: RunSubmitter) -> None:
        self._db, self._graphs, self._blocks, self._submitter = db, graphs, blocks, submitter

    async def fire_once(self, batch: int = 100) -> int:
        due = await self._db.fetch(
            f"""
            SELECT {COLUMNS}, tenant_id, caller, now() FROM crons
            WHERE enabled AND next_run_date <= now() AND graph_id = ANY (%(graphs)s)
            ORDER BY next_run_date LIMIT %(batch)s
            """,
            {"graphs": self._graphs.ids, "batch": batch},
        )
        await asyncio.gather(*map(self._fire, due))
        return len(due)

    async def _fire(self, cron: Row) -> None:
        """Moves the cron on whatever is wrong with it. One that stayed due would keep its place in every batch."""
        ids = Ids(cron["tenant_id"], cron["user_id"], None, cron["thread_id"], None, secrets.token_hex(16)).bind()
        firing = CronFiring(cron["cron_id"], cron["next_run_date"], cron["now"] + _RETRY_UNREADABLE)
        try:
            # Counted from now: firings that were missed while no replica ran become this one.
            timing = Timing.model_validate({name: cron[name] for name in Timing.model_fields})
            firing = dataclasses.replace(firing, following=timing.first_after(cron["now"]))
            caller, wanted = Caller.from_json(cron["caller"]), CronRequest.model_validate(request_fields(cron))
            ids.session_id = caller.session_id
            ids.keep_private({"fields": private_fields(caller.fields), "headers": caller.headers})
            await self._blocks.check(caller)
            await self._submitter.start_for(firing, caller, cron["thread_id"], wanted.run_request(cron["cron_id"]))
            log.info("cron_fired", cron_id=cron["cron_id"])
        except Unavailable:
            raise
        except Exception as error:
            await self._skip(firing, error)

    async def _skip(self, firing: CronFiring, error: Exception) -> None:
        if isinstance(error, ValidationError):  # its own text quotes the values
            error = InvalidRequest(f"{describe(error.errors())}.")
        refusal = error if isinstance(error, GatewayError) else GatewayError()
        skipped = await self._db.fetch(
            "UPDATE crons SET next_run_date = %(following)s, last_error = %(detail)s"
            " WHERE cron_id = %(cron_id)s AND enabled AND next_run_date = %(due)s RETURNING 1",
            # A refusal may name one of the input's keys, and text holds no NUL.
            vars(firing) | {"detail": refusal.detail.replace("\0", "\ufffd")},
        )
        if skipped:  # otherwise another replica has fired it
            cause = None if refusal is error else error
            log.warning("cron_skipped", cron_id=firing.cron_id, code=refusal.code, exc_info=cause)
