"""`threadgate doctor`. It changes no data, and goes on after a problem, so that one run shows them all."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

import click
import psycopg
from pydantic import SecretStr

from threadgate.adoption.adopter import COUNT_UNOWNED
from threadgate.auth.tokens import Authenticator
from threadgate.cli.connecting import connected
from threadgate.cli.dev_state import command_settings
from threadgate.cli.drift_report import drifted_threads
from threadgate.db.migrate import pending_migrations
from threadgate.db.pool import Database
from threadgate.errors import GatewayError, StartupError
from threadgate.loading import LoadedProject
from threadgate.project.auth import load_auth
from threadgate.project.manifest import load_manifest
from threadgate.project.policy import Policy
from threadgate.retention.archive import Archive, explain
from threadgate.retention.snapshot import UnreadableSnapshot
from threadgate.settings import Settings

_OLDEST_POSTGRES = 14
_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}
_SAFEGUARDS = {
    "fsync": "A power cut can corrupt the database",
    "synchronous_commit": "A crash can lose accepted runs, and repeat approved work",
    "autovacuum": "The space of deleted threads is never reused",
}


class Doctor:
    def __init__(self, config: Path) -> None:
        self._config = config
        self._topic = ""
        self._findings: list[str] = []

    async def examine(self) -> int:
        """Prints its findings, and returns the number of problems."""
        with self._checking("settings", "They are valid."):
            settings = command_settings()
        if "problem" not in self._findings:
            await self._examine_with(settings)
        return self._findings.count("problem")

    async def _examine_with(self, settings: Settings) -> None:
        project = db = None
        migrated = False
        with self._checking("keys", "Tokens can be verified."):
            await _check_keys(settings, self._config)
        with self._checking("graphs", "They load, and the policy fits them."):
            unopened = _database_or_placeholder(settings)
            project = LoadedProject.from_config(unopened, self._config)
            project.memory.open()
        async with AsyncExitStack() as stack:
            with self._checking("database", "It is reachable, and set up safely."):
                settings.database()
                db = await stack.enter_async_context(
                    connected(unopened if project else Database(settings), migrated=False)
                )
                await self._check_server(db, settings)
            if db:
                with self._checking("migrations", "The schema is up to date."):
                    migrated = await self._check_migrations(db, settings)
            if project:
                with self._checking("policy", "The nodes that it names exist."):
                    await project.check_question_nodes()
                with self._checking("interrupts", "None was found in the graphs' code."):
                    for sentence in await project.describe_stops():
                        self._say("ok", sentence)
            if db is None:
                return
            if migrated:
                with self._checking("retention", "No sweep has failed, and any archive can be used."):
                    await self._check_retention(db, Archive(db, settings.archive_url))
            if migrated and project:
                with self._checking("threads", "Each has an owner, and fits its graph."):
                    await self._check_threads(db, project)

    async def _check_server(self, db: Database, settings: Settings) -> None:
        (server,) = await db.fetch(
            """
            SELECT current_setting('server_version_num')::integer / 10000 AS version,
                current_setting('transaction_read_only') = 'on' AS read_only,
                current_setting('max_connections')::integer - (SELECT sum(numbackends) FROM pg_stat_database) AS free,
                ARRAY(SELECT name FROM pg_settings WHERE name = ANY (%(safeguards)s) AND setting = 'off') AS turned_off,
                ARRAY(SELECT indexrelid::regclass::text FROM pg_index JOIN pg_class ON oid = indexrelid
                      WHERE NOT indisvalid AND relnamespace::regnamespace::text = current_schema()) AS invalid
            """,
            {"safeguards": list(_SAFEGUARDS)},
        )
        if server["version"] < _OLDEST_POSTGRES:
            self._say("problem", f"PostgreSQL {server['version']} is too old. Upgrade to {_OLDEST_POSTGRES} or later.")
        if server["read_only"]:
            self._say("problem", "The database is read-only. Point THREADGATE_DATABASE_URL at the primary.")
        for index in server["invalid"]:
            self._say("problem", f"The index {index} is invalid. Run: REINDEX INDEX CONCURRENTLY {index};")
        for name in server["turned_off"]:
            self._say("warning", f"{name} is off. {_SAFEGUARDS[name]}. Turn it on in PostgreSQL's configuration.")
        if not db.behind_pooler and server["free"] <= settings.database_pool_size:
            self._say(
                "warning",
                f"Only {server['free']} connections are free, too few for another process. Raise max_connections,"
                " lower THREADGATE_DATABASE_POOL_SIZE, or use PgBouncer.",
            )

    async def _check_migrations(self, db: Database, settings: Settings) -> bool:
        if pending := await pending_migrations(db):
            self._say(
                "warning" if settings.migrate_on_start else "problem",
                f"The database lacks {len(pending)}, from {pending[0]} on, so its threads were not checked."
                f" Run `threadgate migrate`{', or start the server' if settings.migrate_on_start else ''}.",
            )
        return not pending

    async def _check_retention(self, db: Database, archive: Archive) -> None:
        for sweep in await db.fetch("SELECT failure FROM sweeps WHERE failed_at IS NOT NULL"):
            self._say("warning", f"The last sweep failed: {sweep['failure']}. Run `threadgate sweep` to try again.")
        if archive.enabled:
            await archive.check()
        for entry in await db.fetch("SELECT object FROM archives WHERE kept LIMIT 1"):
            try:
                await archive.read(entry["object"])
            except (GatewayError, UnreadableSnapshot) as error:
                advice = "THREADGATE_ARCHIVE_URL must name the place that has the archive's objects."
                self._say("problem", f"An archived thread cannot be read: {explain(error)} {advice}")

    async def _check_threads(self, db: Database, project: LoadedProject) -> None:
        (unowned,) = await db.fetch(COUNT_UNOWNED)
        if count := unowned["count"]:
            self._say("warning", f"{count} have no owner, and are unreachable. `threadgate adopt` gives them one.")
        refused: dict[str, list[str]] = defaultdict(list)
        async for thread_id, reason in drifted_threads(db, project):
            refused[reason].append(thread_id)
        for reason, thread_ids in refused.items():
            self._say("problem", f"Runs would be refused on {len(thread_ids)} of them. {reason}")
            click.echo("\n".join(f"{'':19}{thread_id}" for thread_id in thread_ids))

    @contextmanager
    def _checking(self, topic: str, all_well: str) -> Iterator[None]:
        self._topic, before = topic, len(self._findings)
        try:
            yield
        except (StartupError, GatewayError, psycopg.Error) as error:
            self._say("problem", explain(error))
        if len(self._findings) == before:
            self._say("ok", all_well)

    def _say(self, verdict: str, text: str) -> None:
        self._findings.append(verdict)
        click.echo(f"{click.style(f'{verdict:8}', fg=_COLOURS[verdict])}{self._topic:11}{text}")


async def _check_keys(settings: Settings, config: Path) -> None:
    manifest = None
    with suppress(StartupError):  # the check of the graphs reports a file that cannot be read
        manifest = load_manifest(config)
    if manifest and manifest.auth.path:
        manifest.prepare_process()
        load_auth(manifest, settings, Policy())
        return
    authenticator = Authenticator(settings, Policy().permissions_of)
    await authenticator.load_keys()
    if not await authenticator.ready():
        raise StartupError(
            "The identity provider does not answer. Check the network, and THREADGATE_JWKS_URL or _JWT_ISSUER."
        )


def _database_or_placeholder(settings: Settings) -> Database:
    """Lets the graphs be loaded without a database URL. The database's own check reports that, and opens nothing."""
    return Database(settings.model_copy(update={"database_url": settings.database_url or SecretStr("")}))
