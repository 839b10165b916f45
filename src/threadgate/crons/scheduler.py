"""Fires due crons. The statement that accepts the run also moves the cron on, so each firing happens once."""

import asyncio
import secrets

from threadgate.auth.blocks import BlockList
from threadgate.auth.caller import Caller
from threadgate.crons.models import CronRequest
from threadgate.crons.records import COLUMNS, request_fields
from threadgate.db.pool import Database, Row
from threadgate.errors import GatewayError, Unavailable
from threadgate.logs import Ids, log
from threadgate.project.graphs import Graphs
from threadgate.runs.admission import CronFiring
from threadgate.runs.submission import RunSubmitter


class Scheduler:
    def __init__(self, db: Database, graphs: Graphs, blocks: BlockList, submitter: RunSubmitter) -> None:
        self._db, self._graphs, self._blocks, self._submitter = db, graphs, blocks, submitter

    async def fire_once(self, batch: int = 100) -> int:
        due = await self._db.fetch(
            f"""
            SELECT {COLUMNS}, caller, now() FROM crons
            WHERE enabled AND next_run_date <= now() AND graph_id = ANY (%(graphs)s)
            ORDER BY next_run_date LIMIT %(batch)s
            """,
            {"graphs": self._graphs.ids, "batch": batch},
        )
        await asyncio.gather(*map(self._fire, due))
        return len(due)

    async def _fire(self, cron: Row) -> None:
        caller, wanted = Caller.from_json(cron["caller"]), CronRequest.model_validate(request_fields(cron))
        Ids(caller.tenant_id, caller.user_id, caller.session_id, cron["thread_id"], None, secrets.token_hex(16)).bind()
        # Counted from now: firings that were missed while no replica ran become this one.
        firing = CronFiring(cron["cron_id"], cron["next_run_date"], wanted.first_after(cron["now"]))
        try:
            await self._blocks.check(caller)
            await self._submitter.start_for(firing, caller, cron["thread_id"], wanted.run_request(cron["cron_id"]))
            log.info("cron_fired", cron_id=cron["cron_id"])
        except Unavailable:
            raise
        except Exception as error:
            refusal = error if isinstance(error, GatewayError) else GatewayError()
            skipped = await self._db.fetch(
                "UPDATE crons SET next_run_date = %(following)s, last_error = %(detail)s"
                " WHERE cron_id = %(cron_id)s AND enabled AND next_run_date = %(due)s RETURNING 1",
                vars(firing) | {"detail": refusal.detail},
            )
            if skipped:  # otherwise another replica has fired it
                cause = None if refusal is error else error
                log.warning("cron_skipped", cron_id=cron["cron_id"], code=refusal.code, exc_info=cause)
