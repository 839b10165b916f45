-- Columns of type bytea hold JSON, because what users and graphs write may contain NUL and jsonb may not.

-- One sequence for all threads: a thread that is deleted and created again never meets an old fence.
CREATE SEQUENCE fences;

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
    -- The policy's state_version for that graph, when it last wrote.
    state_version    integer NOT NULL DEFAULT 1,
    -- That graph as it was deployed then: see drift/stamps.py.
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
    ) STORED
) WITH (fillfactor = 80);
CREATE INDEX threads_by_owner ON threads (tenant_id, user_id, created_at);
CREATE INDEX threads_by_activity ON threads (tenant_id, user_id, active_hour) WHERE active_hour IS NOT NULL;
CREATE INDEX stopped_threads ON threads (tenant_id, user_id, status, active_hour) WHERE status <> 'idle';
CREATE UNIQUE INDEX one_thread_per_task ON threads (tenant_id, user_id, business_type, task_id)
    WHERE task_id IS NOT NULL;
CREATE UNIQUE INDEX one_child_per_key ON threads (parent_id, child_key) WHERE parent_id IS NOT NULL;
CREATE INDEX threads_to_discard ON threads (discard_at) WHERE discard_at IS NOT NULL;

-- Labels are metadata without the keys that runs add, so a thread that no client has labelled is not in this index.
-- They are filed under the owner's name, so a search never reads through the matches of others.
CREATE FUNCTION labels_of(tenant text, person text, metadata jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_set('{}', ARRAY[tenant || ' ' || person], metadata - '{graph_id,assistant_id}'::text[])
$$;
CREATE INDEX threads_by_label ON threads USING gin (labels_of(tenant_id, user_id, metadata) jsonb_path_ops)
    WITH (fastupdate = off) WHERE metadata - '{graph_id,assistant_id}'::text[] <> '{}';

CREATE FUNCTION labelled_threads(tenant text, person text, wanted jsonb, most integer) RETURNS text[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN ARRAY(
        SELECT thread_id FROM threads
        WHERE labels_of(tenant_id, user_id, metadata) @> labels_of(tenant, person, wanted)
          AND metadata - '{graph_id,assistant_id}'::text[] <> '{}'
        LIMIT most
    );
END $$;

CREATE TABLE workers (
    worker_id    uuid PRIMARY KEY,
    lease        interval NOT NULL,
    seen_at      timestamptz NOT NULL DEFAULT now(),
    -- Since when its heartbeats have had no gap.
    steady_since timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE runs (
    run_id        uuid PRIMARY KEY,
    thread_id     text NOT NULL REFERENCES threads ON DELETE CASCADE,
    tenant_id     text NOT NULL,
    user_id       text NOT NULL,
    graph_id      text NOT NULL,
    assistant_id  uuid NOT NULL,
    status        text NOT NULL CHECK (status IN ('pending', 'running', 'success', 'error', 'timeout', 'interrupted')),
    strategy      text NOT NULL,
    metadata      jsonb NOT NULL,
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
    approved      text CHECK (approved IN ('work', 'tools')),
    cancel        text CHECK (cancel IN ('interrupt', 'rollback')),
    -- The child threads that a pending run has given up its slot to wait for.
    waiting_for   text[],
    error         jsonb,
    checkpoint_id text,
    last_event_id bigint NOT NULL DEFAULT 0,
    events_kept   boolean NOT NULL DEFAULT false,
    start_at      timestamptz NOT NULL,
    started_at    timestamptz,
    created_at    timestamptz NOT NULL,
    updated_at    timestamptz NOT NULL,
    CONSTRAINT secrets_end_with_the_run CHECK (private IS NULL OR status IN ('pending', 'running'))
);
CREATE UNIQUE INDEX one_running_run_per_thread ON runs (thread_id) WHERE status = 'running';
CREATE INDEX runs_by_thread ON runs (thread_id, created_at);
CREATE INDEX waiting_runs_by_thread ON runs (thread_id, start_at) WHERE status = 'pending';
CREATE INDEX waiting_runs_by_tenant ON runs (tenant_id, start_at) WHERE status = 'pending';
CREATE INDEX running_runs_by_user ON runs (tenant_id, user_id) WHERE status = 'running';
CREATE INDEX waiting_parents ON runs (run_id) WHERE waiting_for IS NOT NULL;
CREATE INDEX runs_with_events ON runs (updated_at) WHERE events_kept;

-- Each row holds consecutive server-sent events, up to and including last_id.
CREATE TABLE run_events (
    run_id  uuid NOT NULL REFERENCES runs ON DELETE CASCADE,
    last_id bigint NOT NULL,
    frames  bytea NOT NULL,
    PRIMARY KEY (run_id, last_id)
);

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

-- LangGraph's tables. run_id lets a run be rolled back; the stock saver ignores it.
ALTER TABLE checkpoints ADD COLUMN run_id uuid;
ALTER TABLE checkpoint_blobs ADD COLUMN run_id uuid;
ALTER TABLE checkpoint_writes ADD COLUMN run_id uuid;
-- The primary keys start with thread_id, so these only slow writes down.
DROP INDEX IF EXISTS checkpoints_thread_id_idx, checkpoint_blobs_thread_id_idx, checkpoint_writes_thread_id_idx;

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

CREATE FUNCTION erase_checkpoints(thread text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM checkpoints WHERE thread_id = thread;
    DELETE FROM checkpoint_blobs WHERE thread_id = thread;
    DELETE FROM checkpoint_writes WHERE thread_id = thread;
END $$;

-- A trigger's statements see rows that a worker committed while the DELETE waited for the thread's lock.
CREATE FUNCTION erase_checkpoints_of_deleted_thread() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM erase_checkpoints(OLD.thread_id);
    RETURN NULL;
END $$;
CREATE TRIGGER checkpoints_go_with_their_thread AFTER DELETE ON threads
    FOR EACH ROW EXECUTE FUNCTION erase_checkpoints_of_deleted_thread();

-- Checkpoints that were here before the gateway have no owner. Creating a thread must not claim them.
CREATE FUNCTION has_checkpoints(thread text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM checkpoints WHERE thread_id = thread)
$$;

-- Batches carry all their bytes in one parameter. A row names its part as [offset, length].
CREATE FUNCTION slice(payload bytea, base integer, part jsonb) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT substring(payload FROM base + (part ->> 0)::integer + 1 FOR (part ->> 1)::integer)
$$;
