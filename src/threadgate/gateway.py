"""One replica: everything is built here once, and handed down."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from starlette.types import ASGIApp

from threadgate import chores
from threadgate.approvals.inbox import Inbox
from threadgate.approvals.records import Approvals
from threadgate.assistants.loans import Loans
from threadgate.assistants.records import Assistants
from threadgate.auth.blocks import BlockList
from threadgate.auth.tokens import Authenticator
from threadgate.checkpoints.hot_threads import HotThreads
from threadgate.children.calls import Children
from threadgate.crons.records import Crons
from threadgate.crons.scheduler import Scheduler
from threadgate.db.idempotency import forget_keys_once
from threadgate.db.migrate import pending_migrations
from threadgate.db.pool import Database
from threadgate.db.writer import Committer
from threadgate.effects.host import RunHost
from threadgate.errors import StartupError
from threadgate.http.headers import ConfigurableHeaders
from threadgate.http.limits import RequestLimits
from threadgate.langgraph_adapter.server_cache import scope_cache_by
from threadgate.loading import LoadedProject, migrate_all
from threadgate.logs.background import carry_ids_into_task_errors, carry_ids_into_threads
from threadgate.observability.audit import Audit, trim_denials_once
from threadgate.observability.metrics import Metrics
from threadgate.observability.trace_metadata import rename_session_in_traces
from threadgate.observability.tracing import open_tracing
from threadgate.privacy.erasure import Eraser
from threadgate.privacy.export import Exporter
from threadgate.project.auth import load_auth
from threadgate.project.cache_scope import find_cache_scope
from threadgate.project.manifest import load_manifest
from threadgate.project.policy import load_policy
from threadgate.retention.archive import Archive
from threadgate.retention.rules import Rules
from threadgate.retention.sweeper import Sweeper
from threadgate.retention.thread_settings import ThreadRetention
from threadgate.runs.admission import RunAdmitter
from threadgate.runs.checking import RunChecker
from threadgate.runs.edits import Editor
from threadgate.runs.following import Follower
from threadgate.runs.queries import Runs
from threadgate.runs.responses import RunResponder
from threadgate.runs.submission import RunSubmitter
from threadgate.runs.timeline import Timeline
from threadgate.settings import Settings
from threadgate.streams.log import EventLog
from threadgate.threads.access import AccessControl
from threadgate.threads.guards import AccessWatcher
from threadgate.threads.queries import Threads
from threadgate.threads.state import States
from threadgate.waiting import detached, stop
from threadgate.webhooks.allowlist import Allowlist
from threadgate.webhooks.sender import WebhookSender
from threadgate.worker.planner import Planner
from threadgate.worker.services import RunServices
from threadgate.worker.worker import Worker


class Gateway:
    """Builds a replica's parts, and starts and stops them. A route gets an attribute by class: `Provided[Runs]`."""

    def __init__(self, settings: Settings, config: Path, app: ASGIApp) -> None:
        self.settings = settings
        self.db = db = Database(settings)
        self.manifest = manifest = load_manifest(config)
        self.policy = policy = load_policy(manifest.folder, manifest.graphs)
        self.authenticator = Authenticator(settings, policy.permissions_of, replaced=bool(manifest.auth.path))
        self.project = project = LoadedProject(db, manifest, policy, settings.max_steps)
        auth, headers = load_auth(manifest, settings, policy), manifest.http.configurable_headers
        self.project_authenticator, self.handlers = auth.authenticator, auth.handlers
        self.headers = ConfigurableHeaders(headers.includes, headers.excludes) if headers.includes else None
        self.memory, self.checkpoints, self.drift = project.memory, project.checkpoints, project.drift
        self.graphs = graphs = project.graphs
        self.limits = RequestLimits.of(settings)
        self.metrics = Metrics(db, graphs.ids)
        self.tracing = open_tracing()
        rename_session_in_traces()
        self.audit = Audit(db)
        self.blocks = BlockList(db)
        self.access = AccessControl(db, policy)
        self.assistants = Assistants(db, graphs, policy)
        self.threads = Threads(db)
        self.states = States(graphs, self.checkpoints, self.drift.migrations)
        self.approvals = Approvals(db)
        self.inbox = Inbox(db, policy)
        self.event_log = EventLog(db)
        planner = Planner(self.access, self.blocks, self.approvals, policy, self.drift, Loans(db))
        self.services = services = RunServices(
            settings,
            policy,
            graphs,
            self.checkpoints,
            HotThreads(settings.thread_cache_bytes),
            Committer(db),
            self.access,
            self.blocks,
            self.approvals,
            planner,
            self.drift,
            lambda run, waits: RunHost(run, waits, self.checkpoints, self.children),
            app,
        )
        self.worker = Worker(db, services, self.event_log)
        allowlist = Allowlist(settings, manifest, policy)
        self.webhooks = WebhookSender(db, allowlist, settings, manifest)
        checker = RunChecker(settings, policy, graphs, self.states, self.approvals, planner, self.drift, allowlist)
        admitter = RunAdmitter(db, self.worker)
        self.submitter = RunSubmitter(
            db,
            graphs,
            self.access,
            self.assistants,
            self.approvals,
            services.turnstile,
            checker,
            admitter,
            auth.handlers,
        )
        self.crons = Crons(db, self.submitter, settings)
        self.scheduler = Scheduler(db, graphs, self.blocks, self.submitter)
        self.runs = Runs(db)
        self.follower = Follower(self.worker, self.event_log, self.runs, self.states)
        self.timeline = Timeline(db, self.worker, self.follower)
        self.watcher = AccessWatcher(
            self.access, self.blocks, self.audit, settings.jwt_leeway_seconds, settings.auth_recheck_seconds
        )
        self.responder = RunResponder(self.follower, self.watcher, self.runs, self.threads, self.worker)
        self.children: Children = Children(
            db, self.access, policy, self.submitter, self.follower, self.states, settings.max_child_depth
        )
        self.editor = Editor(services, self.threads, self.states)
        archive, rules = Archive(db, settings.archive_url), Rules(policy, manifest.checkpointer.ttl)
        self.retention = ThreadRetention(db, rules)
        self.sweeper = Sweeper(db, settings, rules, archive)
        self.eraser = Eraser(db, self.access, archive, self.worker.wake, auth.handlers)
        self.exporter = Exporter(db, self.access, self.threads, self.states, self.inbox, archive)
        self._drain: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Opens, migrates and checks the database, and takes no runs."""
        await self.db.open()
        try:
            if self.settings.migrate_on_start:
                await migrate_all(self.db, self.memory)
            elif pending := await pending_migrations(self.db):
                raise StartupError(f"The database lacks {pending[0]}. Run `threadgate migrate` first.")
            self.memory.open()
            scope_cache_by(partial(find_cache_scope, self.db, asyncio.get_running_loop()))
            await self.authenticator.load_keys()
            await self.project.check_question_nodes()
            yield
        finally:
            await self.db.close()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Connects, then takes runs and does the chores. On exit it hands its runs over."""
        # Sync nodes run on the loop's default executor, whose few threads would be a far lower limit than ours.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(self.settings.max_runs_per_process + 32))
        carry_ids_into_threads()
        carry_ids_into_task_errors(asyncio.get_running_loop())
        async with self.connected(), AsyncExitStack() as stack:
            if self.tracing:
                stack.push_async_callback(self.tracing.flush)
            stack.push_async_callback(self.metrics.gauges.close)
            await self.worker.start()
            stack.push_async_callback(self.worker.stop)
            stack.push_async_callback(self.webhooks.close)
            loops = [chores.repeat(name, *timed) for name, timed in self._chores().items()]
            stack.push_async_callback(stop, *map(detached, loops))
            try:
                yield
            finally:
                await self.begin_shutdown()

    def begin_shutdown(self) -> asyncio.Task[None]:
        """Starts to hand this replica's runs over, once."""
        self._drain = self._drain or detached(self.worker.drain())
        return self._drain

    def _chores(self) -> dict[str, tuple[chores.Chore, float]]:
        db, settings = self.db, self.settings
        events, keys = settings.event_retention_seconds, settings.idempotency_retention_seconds
        sweeps = settings.sweep_interval_seconds or 60 * (self.manifest.checkpointer.ttl.sweep_interval_minutes or 5)
        timed: dict[str, tuple[chores.Chore, float]] = {
            "purge_events": (lambda: self.event_log.purge_once(events), min(events, 30)),
            "forget_idle_threads": (self.services.hot_threads.expire_once, 60),
            "forget_keys": (lambda: forget_keys_once(db, keys), min(keys, 60)),
            "wake_parents": (self.children.wake_parents_once, 0.5),
            "fire_crons": (self.scheduler.fire_once, 1),
            "deliver_webhooks": (self.webhooks.dispatch_once, 0.5),
            "discard_stateless_threads": (self.threads.discard_once, 10),
            "sweep": (lambda: self.sweeper.sweep_if_due(sweeps), min(sweeps, 30)),
            "trim_denials": (lambda: trim_denials_once(db, settings.max_denials_per_tenant), 60),
        }
        if ttl := self.manifest.store.ttl:
            timed["expire_memory"] = self.memory.expire_once, 60 * (ttl.get("sweep_interval_minutes") or 5)
        return timed
