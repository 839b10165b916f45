-- Today's tables, for reading. Databases are built by migrations/, and a test keeps the two equal.
-- It follows LangGraph's own tables (checkpoints, checkpoint_blobs, checkpoint_writes and store).
-- Columns of type bytea hold JSON, because what users and graphs write may contain NUL and jsonb may not.

-- ==== Shared ====

-- One sequence for all threads: a thread that is deleted and created again never meets an old fence.
CREATE SEQUENCE fences;

-- Trigger functions keep their names from release to release. Their bodies are in the features' functions.sql.
CREATE FUNCTION erase_checkpoints_of_deleted_thread() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION refuse_audit_change() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION announce_finished_run() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION announce_approval() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION erase_deliveries_of_deleted_thread() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION refuse_to_delete_held_thread() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION keep_decisions_of_deleted_thread() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';

-- The numbered files that have been applied.
CREATE TABLE threadgate_migrations (
    name       text PRIMARY KEY,
    checksum   text NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- The sets of SQL functions that are installed: see functions.py.
CREATE TABLE function_versions (
    version      text PRIMARY KEY,
    installed_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- ==== Threads ====

-- Labels are metadata without the keys that runs add, so a thread that no client has labelled is not in this index.
-- They are filed under the owner's name, so a search never reads through the matches of others.
CREATE FUNCTION labels_of(tenant text, person text, metadata jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_set('{}', ARRAY[tenant || ' ' || person], metadata - '{graph_id,assistant_id}'::text[])
$$;

CREATE TABLE threads (
    thread_id        text PRIMARY KEY,
    tenant_id        text NOT NULL,
    user_id          text NOT NULL,
    fence            bigint NOT NULL DEFAULT 0,
    open_runs        integer NOT NULL DEFAULT 0 CHECK (open_runs >= 0),
    -- How the last run left it. Clients see "busy" instead while open_runs > 0.
    status           text NOT NULL DEFAULT 'idle' CHECK (status IN ('idle', 'interrupted', 'error')),
    -- The graph that wrote the newest checkpoint. Unlike metadata.graph_id, no client can set it.
    graph_id         text,
    -- That graph as it was deployed then: see state_migration/stamps.py.
    stamp            text,
    -- Set on a worker's own thread, which goes wherever its parent goes.
    parent_id        text REFERENCES threads ON DELETE CASCADE,
    child_key        text,
    -- From the root to the parent.
    ancestors        text[],
    metadata         jsonb NOT NULL DEFAULT '{}',
    state_values     bytea,
    interrupts       bytea,
    error            jsonb,
    last_run_id      uuid,
    business_type    text,
    task_id          text,
    -- A stateless run's thread: never listed, and deleted at discard_at.
    temporary        boolean NOT NULL DEFAULT false,
    discard_at       timestamptz,
    created_at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    updated_at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    state_updated_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- NULL unless searches list it. With an index on updated_at itself, each run would write to every index here.
    active_hour      timestamptz GENERATED ALWAYS AS (
        CASE WHEN parent_id IS NULL AND NOT temporary THEN date_bin('1 hour', updated_at, '2000-01-01Z') END
    ) STORED,
    -- Runs write none of these columns. A state that activity ends is stored as the time that it was true for.
    ttl_minutes      float8,
    ttl_strategy     text CHECK (ttl_strategy IN ('delete', 'keep_latest')),
    -- The thread is closed while this equals updated_at.
    closed_at        timestamptz,
    held_at          timestamptz,
    -- When it was restored or adopted, which counts as activity but is not part of its story.
    arrived_at       timestamptz,
    -- A mark holds while marked_for is the last activity of the thread and its children.
    marked_at        timestamptz,
    marked_for       timestamptz,
    mark_reason      text CHECK (mark_reason IN ('idle', 'closed', 'budget', 'keep_latest')),
    pruned_for       timestamptz,
    -- When to delete its unused pieces, if that could not be done at once.
    collect_at       timestamptz,
    -- Until when a state edit, a prune or a compaction may be at work. They have no run to show that it is in use.
    fence_held_until timestamptz
) WITH (fillfactor = 80);
CREATE INDEX threads_by_owner ON threads (tenant_id, user_id, created_at);
CREATE INDEX threads_by_activity ON threads (tenant_id, user_id, active_hour) WHERE active_hour IS NOT NULL;
CREATE INDEX stopped_threads ON threads (tenant_id, user_id, status, active_hour) WHERE status <> 'idle';
CREATE UNIQUE INDEX one_thread_per_task ON threads (tenant_id, user_id, business_type, task_id)
    WHERE task_id IS NOT NULL;
CREATE UNIQUE INDEX one_child_per_key ON threads (parent_id, child_key) WHERE parent_id IS NOT NULL;
CREATE INDEX threads_to_discard ON threads (discard_at) WHERE discard_at IS NOT NULL;
CREATE INDEX threads_by_label ON threads USING gin (labels_of(tenant_id, user_id, metadata) jsonb_path_ops)
    WITH (fastupdate = off) WHERE metadata - '{graph_id,assistant_id}'::text[] <> '{}';
CREATE INDEX threads_to_sweep ON threads (thread_id) WHERE ttl_minutes IS NOT NULL OR marked_at IS NOT NULL;
CREATE INDEX threads_to_collect ON threads (collect_at) WHERE collect_at IS NOT NULL;
CREATE INDEX threads_on_hold ON threads (tenant_id, held_at) WHERE held_at IS NOT NULL;

CREATE TABLE grants (
    thread_id   text NOT NULL REFERENCES threads ON DELETE CASCADE,
    tenant_id   text NOT NULL,
    user_id     text NOT NULL,
    permissions text[] NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (thread_id, user_id)
);
CREATE INDEX grants_by_user ON grants (tenant_id, user_id);

CREATE TABLE idempotency_keys (
    tenant_id  text NOT NULL,
    user_id    text NOT NULL,
    key        text NOT NULL,
    digest     text NOT NULL,
    -- Deferred, so that a key can be claimed before the thread that it will name is made.
    thread_id  text REFERENCES threads ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED,
    created_id text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, user_id, key)
);
CREATE INDEX idempotency_keys_by_thread ON idempotency_keys (thread_id);
CREATE INDEX idempotency_keys_by_age ON idempotency_keys (created_at);

-- ==== Checkpoints ====

-- LangGraph's tables. run_id lets a run be rolled back; the stock saver ignores it.
ALTER TABLE checkpoints ADD COLUMN run_id uuid;
ALTER TABLE checkpoint_blobs ADD COLUMN run_id uuid;
ALTER TABLE checkpoint_writes ADD COLUMN run_id uuid;
-- The primary keys start with thread_id, so these only slow writes down.
DROP INDEX IF EXISTS checkpoints_thread_id_idx, checkpoint_blobs_thread_id_idx, checkpoint_writes_thread_id_idx;
CREATE TRIGGER checkpoints_go_with_their_thread AFTER DELETE ON threads
    FOR EACH ROW EXECUTE FUNCTION erase_checkpoints_of_deleted_thread();

-- Large values, cut up so that a thread stores each stretch once: see content/writing.py. Checkpoints, events and
-- threads.state_values refer to them.
CREATE TABLE pieces (
    thread_id text COLLATE "C" NOT NULL REFERENCES threads ON DELETE CASCADE,
    digest    uuid NOT NULL,
    -- The piece's bytes are these, followed by those of its parts.
    data      bytea NOT NULL,
    parts     uuid[],
    PRIMARY KEY (thread_id, digest)
) WITH (toast_tuple_target = 8160);

-- The declared types of a graph's state fields, in the deploy that a stamp stands for.
CREATE TABLE field_types (stamp text PRIMARY KEY, types jsonb NOT NULL);

-- ==== Runs ====

CREATE TABLE workers (
    worker_id        uuid PRIMARY KEY,
    lease            interval NOT NULL,
    seen_at          timestamptz NOT NULL DEFAULT now(),
    -- Since when its heartbeats have had no gap.
    steady_since     timestamptz NOT NULL DEFAULT now(),
    -- The functions that it calls, which are not dropped while this row exists.
    function_version text NOT NULL,
    -- The state_version of each graph that it executes.
    state_versions   jsonb NOT NULL DEFAULT '{}'
);

CREATE TABLE runs (
    run_id        uuid PRIMARY KEY,
    thread_id     text NOT NULL REFERENCES threads ON DELETE CASCADE,
    tenant_id     text NOT NULL,
    user_id       text NOT NULL,
    -- The requester, if the run carries out another person's decision.
    on_behalf_of  text,
    graph_id      text NOT NULL,
    assistant_id  uuid NOT NULL,
    status        text NOT NULL CHECK (status IN ('pending', 'running', 'success', 'error', 'timeout', 'interrupted')),
    strategy      text NOT NULL,
    metadata      jsonb NOT NULL,
    -- The version of the JSON in kwargs and private. A replica claims only those that it knows.
    format        smallint NOT NULL DEFAULT 1,
    kwargs        bytea NOT NULL,
    -- The caller, config and context, which may hold secrets.
    private       bytea,
    webhook       text,
    worker_id     uuid,
    attempt       integer NOT NULL DEFAULT 0,
    crashes       integer NOT NULL DEFAULT 0,
    -- How many attempts ended inside a node, and whether one has since the run began its approved work.
    breaks        integer NOT NULL DEFAULT 0,
    broken        boolean NOT NULL DEFAULT false,
    -- Set when a run that needed checks has passed them and used up its decisions.
    begun         boolean NOT NULL DEFAULT false,
    -- The labels of the authority that it got then: see approvals/authority.py.
    authority     jsonb,
    cancel        text CHECK (cancel IN ('interrupt', 'rollback')),
    -- The child threads that a pending run has given up its slot to wait for.
    waiting_for   text[],
    error         jsonb,
    checkpoint_id text,
    last_event_id bigint NOT NULL DEFAULT 0,
    events_kept   boolean NOT NULL DEFAULT false,
    start_at      timestamptz NOT NULL,
    started_at    timestamptz,
    -- How long it has waited for child threads, which its time limit leaves out.
    waited        interval,
    created_at    timestamptz NOT NULL,
    updated_at    timestamptz NOT NULL,
    -- The lowest state_version of its graph that can run it: that of the replica that accepted it, or of its thread.
    state_version integer NOT NULL DEFAULT 1,
    -- The keys of the state that the graph's output_schema leaves out of the run's result.
    private_keys  jsonb,
    -- By graph, the state_version of a child's result that this run's replica was too old to read.
    child_versions jsonb,
    -- The fence and serial of the last commit whose usage and audit rows were added. A commit may be sent twice.
    counted_up_to bigint[],
    CONSTRAINT secrets_end_with_the_run CHECK (private IS NULL OR status IN ('pending', 'running'))
);
CREATE UNIQUE INDEX one_running_run_per_thread ON runs (thread_id) WHERE status = 'running';
CREATE INDEX runs_by_thread ON runs (thread_id, created_at);
CREATE INDEX waiting_runs_by_thread ON runs (thread_id, start_at) WHERE status = 'pending';
CREATE INDEX waiting_runs_by_tenant ON runs (tenant_id, start_at) WHERE status = 'pending';
CREATE INDEX waiting_runs_by_user ON runs (tenant_id, user_id, start_at) WHERE status = 'pending';
CREATE INDEX running_runs_by_user ON runs (tenant_id, user_id) WHERE status = 'running';
CREATE INDEX waiting_parents ON runs (run_id) WHERE waiting_for IS NOT NULL;
CREATE INDEX runs_with_events ON runs (updated_at) WHERE events_kept;

-- Each row holds consecutive server-sent events, up to and including last_id.
CREATE TABLE run_events (
    run_id  uuid NOT NULL REFERENCES runs ON DELETE CASCADE,
    last_id bigint NOT NULL,
    frames  bytea NOT NULL,
    -- A large event's data, and the offset in `frames` at which it has been left out.
    reference    bytea,
    reference_at integer,
    PRIMARY KEY (run_id, last_id)
);

-- What once() and child_thread() have done. type is NULL until there is a result.
CREATE TABLE effects (
    thread_id text NOT NULL REFERENCES threads ON DELETE CASCADE,
    effect_id text NOT NULL,
    tries     integer NOT NULL,
    in_doubt  boolean NOT NULL,
    type      text,
    result    bytea,
    -- It came with a copy of a thread, so its outside key was another.
    inherited boolean NOT NULL DEFAULT false,
    PRIMARY KEY (thread_id, effect_id)
);

-- ==== Approvals ====

-- The request that a stopped thread goes on with. It holds the requester's config, and lasts until the thread settles
-- elsewhere.
CREATE TABLE pauses (
    thread_id     text PRIMARY KEY REFERENCES threads ON DELETE CASCADE,
    tenant_id     text NOT NULL,
    user_id       text NOT NULL,
    graph_id      text NOT NULL,
    assistant_id  uuid NOT NULL,
    checkpoint_id text NOT NULL,
    -- A GraphRequest: whom the graph works for, and with which config.
    request       bytea NOT NULL,
    -- Someone's decision rests on this config, so an answer to a question cannot change it.
    sealed        boolean NOT NULL,
    -- The ticket that going on takes. No foreign key: a copy of the thread may have spent it.
    ticket_id     uuid,
    -- After a state edit: the kind and node of each gate that it replaced, by interrupt id.
    edit          jsonb
);
CREATE INDEX pauses_by_requester ON pauses (tenant_id, user_id);

-- The right to go on inside approved work. A thread and its copies spend it once between them, by deleting the row.
CREATE TABLE tickets (
    ticket_id uuid PRIMARY KEY,
    thread_id text NOT NULL REFERENCES threads ON DELETE CASCADE
);
CREATE INDEX tickets_by_thread ON tickets (thread_id);

-- One for each interrupt, question, breakpoint or retry that a thread has stopped at.
CREATE TABLE approvals (
    approval_id        uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    thread_id          text REFERENCES threads ON DELETE CASCADE,
    -- It takes the place of thread_id when the thread of a kept record is deleted.
    deleted_thread_id  text,
    tenant_id          text NOT NULL,
    owner_id           text NOT NULL,
    graph_id           text NOT NULL,
    assistant_id       uuid NOT NULL,
    kind               text NOT NULL CHECK (kind IN ('interrupt', 'breakpoint', 'retry', 'question')),
    node               text NOT NULL,
    checkpoint_id      text NOT NULL,
    interrupt_id       text NOT NULL,
    value              bytea NOT NULL,
    response_schema    bytea,
    -- Where the gate was met: a Source of approvals/records.py. NULL if it was adopted, or stored by 0.1.
    source             jsonb,
    status             text NOT NULL DEFAULT 'pending'
                     CHECK (status IN ('pending', 'approved', 'rejected', 'answered', 'superseded', 'expired')),
    -- The thread still stands at this gate: no run has used the decision up, or moved the thread elsewhere.
    open               boolean NOT NULL DEFAULT true,
    -- A closed record that came with a copy of a thread. It is in no inbox.
    inherited          boolean NOT NULL DEFAULT false,
    webhook            text,
    requested_by       text NOT NULL,
    requested_run_id   uuid,
    -- How many different people must give the same answer, and those who have given decision_value so far.
    approvals_required integer NOT NULL DEFAULT 1,
    approved_by        text[] NOT NULL DEFAULT '{}',
    -- Policy has other people decide, so the record outlives its thread.
    kept               boolean NOT NULL DEFAULT false,
    -- Whoever completed the decision.
    decided_by         text,
    decided_at         timestamptz,
    decision_value     bytea,
    comment            text,
    -- The run that carries the decision out.
    run_id             uuid,
    created_at         timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at         timestamptz,
    -- Every vote, as JSON objects with commas between them, and everyone who has cast one.
    votes              bytea,
    voters             text[] NOT NULL DEFAULT '{}',
    -- The positions of the tool calls that someone has refused. No later vote can approve them.
    refused_calls      integer[] NOT NULL DEFAULT '{}',
    CONSTRAINT only_decisions_outlive_their_thread
        CHECK (thread_id IS NOT NULL OR kept AND NOT open AND deleted_thread_id IS NOT NULL)
);
CREATE UNIQUE INDEX one_open_approval_per_gate ON approvals (thread_id, checkpoint_id, interrupt_id) WHERE open;
CREATE INDEX approvals_by_thread ON approvals (thread_id, checkpoint_id);
CREATE INDEX approvals_by_owner ON approvals (tenant_id, owner_id, status, (kind = 'question'), created_at);
CREATE INDEX approvals_by_decider ON approvals (tenant_id, decided_by, status, (kind = 'question'), created_at)
    WHERE decided_by IS NOT NULL;
-- It includes what /metrics needs to count them.
CREATE INDEX pending_approvals_by_graph ON approvals (tenant_id, graph_id, created_at) INCLUDE (status, kind, expires_at)
    WHERE status = 'pending';
CREATE INDEX approvals_of_deleted_threads ON approvals (deleted_thread_id) WHERE deleted_thread_id IS NOT NULL;
CREATE INDEX approvals_by_several ON approvals (tenant_id, created_at)
    WHERE cardinality(approved_by) > CASE WHEN status = 'approved' THEN 1 ELSE 0 END;
CREATE TRIGGER decisions_outlive_their_thread BEFORE DELETE ON threads
    FOR EACH ROW WHEN (NOT OLD.temporary) EXECUTE FUNCTION keep_decisions_of_deleted_thread();

-- ==== Assistants and crons ====

CREATE TABLE assistants (
    assistant_id uuid PRIMARY KEY,
    tenant_id    text NOT NULL,
    user_id      text NOT NULL,
    shared       boolean NOT NULL DEFAULT false,
    version      integer NOT NULL DEFAULT 1,
    last_version integer NOT NULL DEFAULT 1,
    created_at   timestamptz NOT NULL DEFAULT now(),
    updated_at   timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX assistants_by_owner ON assistants (tenant_id, user_id);
CREATE INDEX shared_assistants ON assistants (tenant_id) WHERE shared;

CREATE TABLE assistant_versions (
    assistant_id uuid NOT NULL REFERENCES assistants ON DELETE CASCADE,
    version      integer NOT NULL,
    graph_id     text NOT NULL,
    name         text NOT NULL,
    description  text,
    config       jsonb NOT NULL,
    context      jsonb NOT NULL,
    metadata     jsonb NOT NULL,
    saved_at     timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (assistant_id, version)
);

CREATE TABLE crons (
    cron_id       uuid PRIMARY KEY,
    tenant_id     text NOT NULL,
    user_id       text NOT NULL,
    thread_id     text REFERENCES threads ON DELETE CASCADE,
    assistant_id  uuid NOT NULL,
    graph_id      text NOT NULL,
    schedule      text NOT NULL,
    timezone      text,
    end_time      timestamptz,
    enabled       boolean NOT NULL,
    metadata      jsonb NOT NULL,
    -- The request for each run, which may hold secrets, and the caller that it is made as.
    payload       bytea NOT NULL,
    caller        jsonb NOT NULL,
    next_run_date timestamptz,
    -- Why the last firing started no run.
    last_error    text,
    created_at    timestamptz NOT NULL DEFAULT now(),
    updated_at    timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX crons_by_owner ON crons (tenant_id, user_id);
CREATE INDEX crons_by_thread ON crons (thread_id) WHERE thread_id IS NOT NULL;
CREATE INDEX due_crons ON crons (next_run_date) WHERE enabled;

-- ==== Webhooks ====

CREATE TABLE webhook_deliveries (
    delivery_id  uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    tenant_id    text NOT NULL,
    user_id      text NOT NULL,
    -- No foreign key: a stateless run's delivery outlives its thread.
    thread_id    text NOT NULL,
    url          text NOT NULL,
    body         jsonb NOT NULL,
    -- The thread's values when the run ended.
    state_values bytea,
    attempts     integer NOT NULL DEFAULT 0,
    due_at       timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX due_deliveries ON webhook_deliveries (tenant_id, due_at);
CREATE INDEX deliveries_by_thread ON webhook_deliveries (thread_id);
CREATE TRIGGER finished_runs_are_announced AFTER UPDATE OF status ON runs FOR EACH ROW
    WHEN (NEW.webhook IS NOT NULL AND OLD.status IN ('pending', 'running') AND NEW.status NOT IN ('pending', 'running'))
    EXECUTE FUNCTION announce_finished_run();
CREATE TRIGGER pending_approvals_are_announced AFTER INSERT ON approvals FOR EACH ROW
    WHEN (NEW.webhook IS NOT NULL AND NEW.open AND NEW.status = 'pending') EXECUTE FUNCTION announce_approval();
CREATE TRIGGER deliveries_go_with_their_thread AFTER DELETE ON threads FOR EACH ROW
    WHEN (NOT OLD.temporary) EXECUTE FUNCTION erase_deliveries_of_deleted_thread();

-- ==== Blocks, quotas and audit ====

CREATE TABLE blocks (
    block_id   bigint GENERATED ALWAYS AS IDENTITY,
    tenant_id  text NOT NULL,
    kind       text NOT NULL CHECK (kind IN ('user', 'session')),
    name       text NOT NULL,
    blocked_by text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, kind, name)
);

CREATE TABLE usage (
    tenant_id     text NOT NULL,
    day           date NOT NULL,
    user_id       text NOT NULL,
    graph_id      text NOT NULL,
    runs          bigint NOT NULL,
    input_tokens  bigint NOT NULL,
    output_tokens bigint NOT NULL,
    PRIMARY KEY (tenant_id, day, user_id, graph_id)
) WITH (fillfactor = 70);
CREATE INDEX usage_by_user ON usage (tenant_id, user_id, day, graph_id);

-- The runs that a user, or with user_id = '' a whole tenant, has started in the minute from started_at.
CREATE TABLE rate_windows (
    tenant_id  text NOT NULL,
    user_id    text NOT NULL,
    started_at timestamptz NOT NULL,
    runs       integer NOT NULL,
    PRIMARY KEY (tenant_id, user_id)
);

CREATE TABLE audit (
    audit_id   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    tenant_id  text NOT NULL,
    user_id    text,
    session_id text,
    thread_id  text,
    run_id     text,
    request_id text,
    action     text NOT NULL,
    detail     jsonb NOT NULL
);
CREATE INDEX audit_by_tenant ON audit (tenant_id, created_at, audit_id);
CREATE INDEX audit_by_action ON audit (tenant_id, action, created_at, audit_id);
CREATE INDEX audit_by_user ON audit (tenant_id, user_id, created_at, audit_id);
CREATE INDEX audit_by_session ON audit (tenant_id, session_id, created_at, audit_id);
CREATE INDEX audit_by_thread ON audit (tenant_id, thread_id, created_at, audit_id);
CREATE INDEX audit_by_run ON audit (tenant_id, run_id, created_at, audit_id);
CREATE INDEX audit_by_request ON audit (tenant_id, request_id, created_at, audit_id);
CREATE TRIGGER audit_is_never_edited BEFORE UPDATE OR TRUNCATE ON audit EXECUTE FUNCTION refuse_audit_change();
CREATE TRIGGER only_denials_leave_the_audit BEFORE DELETE ON audit
    FOR EACH ROW WHEN (OLD.action <> 'denied') EXECUTE FUNCTION refuse_audit_change();

CREATE TABLE denial_counts (tenant_id text PRIMARY KEY, denials bigint NOT NULL);

-- ==== Retention ====

CREATE TRIGGER held_threads_stay BEFORE DELETE ON threads
    FOR EACH ROW WHEN (OLD.held_at IS NOT NULL OR OLD.parent_id IS NOT NULL)
    EXECUTE FUNCTION refuse_to_delete_held_thread();

-- A row comes before its object and goes after it, so that no kill leaves an object that erasure cannot find.
-- One that is neither kept nor being written is waiting to be removed.
CREATE TABLE archives (
    object        text PRIMARY KEY,
    thread_id     text NOT NULL,
    tenant_id     text NOT NULL,
    user_id       text NOT NULL,
    -- The other users who wrote something in it.
    guests        text[] NOT NULL,
    kept          boolean NOT NULL DEFAULT false,
    writing_until timestamptz,
    archived_at   timestamptz NOT NULL DEFAULT now(),
    -- The ids of the thread's descendants, which are in the same object. NULL until an older object has been read.
    children      text[]
);
CREATE INDEX archives_by_thread ON archives (thread_id);
CREATE INDEX archives_by_owner ON archives (tenant_id, user_id);
CREATE INDEX archives_by_child ON archives USING gin (children);
CREATE INDEX archives_to_read ON archives (tenant_id, user_id) WHERE children IS NULL;
CREATE INDEX archives_to_remove ON archives (object) WHERE NOT kept;

CREATE TABLE sweeps (
    only_row         boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- Keeps replicas from sweeping at once, which would be safe, but over the rate.
    sweeper          uuid,
    busy_until       timestamptz,
    succeeded_at     timestamptz,
    duration_seconds float8,
    threads_deleted  bigint NOT NULL DEFAULT 0,
    failed_at        timestamptz,
    failure          text
);
INSERT INTO sweeps DEFAULT VALUES;

-- ==== Storage settings ====

DO $$
BEGIN
    ALTER TABLE checkpoints ALTER COLUMN checkpoint SET COMPRESSION lz4;
    ALTER TABLE checkpoint_blobs ALTER COLUMN blob SET COMPRESSION lz4;
    ALTER TABLE checkpoint_writes ALTER COLUMN blob SET COMPRESSION lz4;
    ALTER TABLE threads ALTER COLUMN state_values SET COMPRESSION lz4;
    ALTER TABLE runs ALTER COLUMN kwargs SET COMPRESSION lz4;
    ALTER TABLE run_events ALTER COLUMN frames SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;  -- this PostgreSQL was built without lz4, and keeps its slower default
END $$;

-- By default a table is vacuumed when a fifth of it is dead, and until then it grows.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY '{threads,runs,run_events,approvals,checkpoints,checkpoint_blobs,checkpoint_writes}'::text[]
    LOOP
        EXECUTE format('ALTER TABLE %I SET (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000,'
            ' toast.autovacuum_vacuum_scale_factor = 0.02, toast.autovacuum_vacuum_threshold = 5000)', name);
    END LOOP;
END $$;
