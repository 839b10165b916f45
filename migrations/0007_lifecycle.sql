-- Runs write none of these columns. A state that activity ends is stored as the time that it was true for.
ALTER TABLE threads
    ADD COLUMN ttl_minutes  float8,
    ADD COLUMN ttl_strategy text CHECK (ttl_strategy IN ('delete', 'keep_latest')),
    -- The thread is closed while this equals updated_at.
    ADD COLUMN closed_at    timestamptz,
    ADD COLUMN held_at      timestamptz,
    -- When it was restored or adopted, which counts as activity but is not part of its story.
    ADD COLUMN arrived_at   timestamptz,
    -- A mark holds while marked_for is the last activity of the thread and its children.
    ADD COLUMN marked_at    timestamptz,
    ADD COLUMN marked_for   timestamptz,
    ADD COLUMN mark_reason  text CHECK (mark_reason IN ('idle', 'closed', 'budget', 'keep_latest')),
    ADD COLUMN pruned_for   timestamptz;
CREATE INDEX threads_to_sweep ON threads (thread_id) WHERE ttl_minutes IS NOT NULL OR marked_at IS NOT NULL;
CREATE INDEX threads_on_hold ON threads (tenant_id, held_at) WHERE held_at IS NOT NULL;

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
    archived_at   timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX archives_by_thread ON archives (thread_id);
CREATE INDEX archives_by_owner ON archives (tenant_id, user_id);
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

-- A thread and all its descendants.
CREATE FUNCTION family_of(root text) RETURNS text[] LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    family text[] := '{}';
    generation text[] := ARRAY[root];
BEGIN
    WHILE cardinality(generation) > 0 LOOP
        family := family || generation;
        generation := ARRAY(SELECT thread_id FROM threads WHERE parent_id = ANY (generation));
    END LOOP;
    RETURN family;
END $$;

-- When a thread or a child was last used, and why retention may not take it, if it may not.
CREATE FUNCTION standing_of(root text, OUT active_at timestamptz, OUT kept_for text) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    family text[] := family_of(root);
BEGIN
    SELECT max(greatest(updated_at, arrived_at)),
        CASE WHEN bool_or(held_at IS NOT NULL) THEN 'hold' WHEN bool_or(open_runs > 0) THEN 'run' END
    INTO active_at, kept_for FROM threads WHERE thread_id = ANY (family);
    IF kept_for IS NULL AND EXISTS (
        SELECT FROM approvals WHERE thread_id = ANY (family) AND open
          AND approval_status(status, expires_at) = 'pending' AND (kind <> 'question' OR carries IS NOT NULL)
    ) THEN
        kept_for := 'approval';
    ELSIF kept_for IS NULL AND EXISTS (
        SELECT FROM crons WHERE thread_id = ANY (family) AND (enabled AND next_run_date IS NOT NULL) IS TRUE
          AND (user_id = (SELECT user_id FROM threads WHERE thread_id = root) OR 'thread:run' = ANY (
              (SELECT permissions FROM grants WHERE (thread_id, user_id) = (crons.thread_id, crons.user_id))::text[]
          ))
    ) THEN
        kept_for := 'cron';
    END IF;
END $$;

-- A hold covers a thread's descendants, and the ancestors whose deletion would take it along.
CREATE FUNCTION is_held(thread text) RETURNS boolean LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    relatives text[] := family_of(thread);
BEGIN
    LOOP
        thread := (SELECT parent_id FROM threads WHERE thread_id = thread);
        EXIT WHEN thread IS NULL;
        relatives := relatives || thread;
    END LOOP;
    RETURN (SELECT coalesce(bool_or(held_at IS NOT NULL), false) FROM threads WHERE thread_id = ANY (relatives));
END $$;

CREATE FUNCTION refuse_to_delete_held_thread() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.held_at IS NOT NULL OR is_held(OLD.thread_id) THEN
        RAISE restrict_violation USING MESSAGE = 'the thread is on legal hold', DETAIL = OLD.thread_id;
    END IF;
    RETURN OLD;
END $$;
CREATE TRIGGER held_threads_stay BEFORE DELETE ON threads
    FOR EACH ROW WHEN (OLD.held_at IS NOT NULL OR OLD.parent_id IS NOT NULL)
    EXECUTE FUNCTION refuse_to_delete_held_thread();

-- pg_column_size reads a large value's stored size without fetching the value.
CREATE FUNCTION stored_bytes(root text) RETURNS bigint LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    family text[] := family_of(root);
    row_and_index constant integer := 250;
BEGIN
    RETURN (SELECT coalesce(sum(row_and_index + coalesce(size, 0)), 0) FROM (
        SELECT pg_column_size(metadata) + coalesce(pg_column_size(state_values), 0) FROM threads
        WHERE thread_id = ANY (family)
        UNION ALL SELECT pg_column_size(checkpoint) + pg_column_size(metadata) FROM checkpoints
        WHERE thread_id = ANY (family)
        UNION ALL SELECT pg_column_size(blob) FROM checkpoint_blobs WHERE thread_id = ANY (family)
        UNION ALL SELECT pg_column_size(blob) FROM checkpoint_writes WHERE thread_id = ANY (family)
        UNION ALL SELECT pg_column_size(kwargs) + pg_column_size(metadata) FROM runs WHERE thread_id = ANY (family)
    ) AS stored (size));
END $$;

-- The statistics never know how many threads a sweep has just marked, and a plan that sorts would read all of them for
-- each page.
CREATE FUNCTION page_of_threads(after text, size integer, everything boolean) RETURNS SETOF threads LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    IF everything THEN
        RETURN QUERY SELECT * FROM threads WHERE thread_id > after ORDER BY thread_id LIMIT size;
    ELSE
        RETURN QUERY SELECT * FROM threads WHERE thread_id > after AND (ttl_minutes IS NOT NULL OR marked_at IS NOT NULL)
        ORDER BY thread_id LIMIT size;
    END IF;
END $$;

-- A null reason takes the mark off. A thread that is locked is in use, and waits for the next sweep.
CREATE FUNCTION mark_threads(changes jsonb) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT * FROM jsonb_to_recordset(changes) AS (thread_id text, reason text, active_at timestamptz) LOOP
        UPDATE threads SET mark_reason = item.reason,
            marked_at = CASE WHEN item.reason IS NOT NULL THEN now() END,
            marked_for = CASE WHEN item.reason IS NOT NULL THEN item.active_at END
        WHERE thread_id = (SELECT thread_id FROM threads WHERE thread_id = item.thread_id FOR NO KEY UPDATE SKIP LOCKED);
    END LOOP;
END $$;

-- The last check of a sweep, under the locks of the thread and its children. Returns the threads that it deleted.
-- Each item has the marked_at that the sweep saw and, with an archive, the object and how many threads it holds.
CREATE FUNCTION delete_expired_threads(batch jsonb) RETURNS text[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    item record;
    thread record;
    family text[];
    locked text[];
    deleted text[] := '{}';
    entries jsonb[] := '{}';
BEGIN
    FOR item IN
        SELECT * FROM jsonb_to_recordset(batch) AS (thread_id text, marked_at timestamptz, object text, members integer)
    LOOP
        family := family_of(item.thread_id);
        CONTINUE WHEN cardinality(family) <> item.members;  -- the object has a child that has been erased since
        locked := ARRAY(SELECT thread_id FROM threads WHERE thread_id = ANY (family) FOR UPDATE SKIP LOCKED);
        CONTINUE WHEN NOT locked @> family;
        SELECT tenant_id, user_id, mark_reason INTO thread FROM threads, standing_of(thread_id)
        WHERE thread_id = item.thread_id AND marked_at IS NOT DISTINCT FROM item.marked_at
          AND marked_for = active_at AND kept_for IS NULL;
        CONTINUE WHEN NOT FOUND;
        IF item.object IS NOT NULL THEN
            UPDATE archives SET kept = true, writing_until = NULL WHERE object = item.object AND writing_until > now();
            CONTINUE WHEN NOT FOUND;
        END IF;
        DELETE FROM threads WHERE thread_id = item.thread_id;
        deleted := deleted || item.thread_id;
        entries := entries || jsonb_build_object(
            'tenant_id', thread.tenant_id, 'thread_id', item.thread_id, 'action', 'thread_expired', 'detail',
            jsonb_build_object('owner_id', thread.user_id, 'rule', thread.mark_reason, 'archived', item.object IS NOT NULL)
        );
    END LOOP;
    PERFORM record_audit(to_jsonb(entries));
    UPDATE sweeps SET threads_deleted = threads_deleted + cardinality(deleted) WHERE only_row;
    RETURN deleted;
END $$;

-- Deletes threads, given as [thread_id, owner] pairs, and gives up what the archive has under the same ids.
CREATE FUNCTION erase_threads(tenant text, wanted jsonb, entry jsonb, OUT erased integer, OUT busy boolean, OUT objects text[])
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    item record;
    family text[] := ARRAY(SELECT unnest(family_of(pair ->> 0)) FROM jsonb_array_elements(wanted) AS pair);
    live text[];
    archived text[];
    entries jsonb[] := '{}';
BEGIN
    -- In the order of their ids, as a group commit locks them.
    SELECT coalesce(bool_or(open_runs > 0), false), array_agg(thread_id) INTO busy, live FROM (
        SELECT thread_id, open_runs FROM threads WHERE thread_id = ANY (family) ORDER BY thread_id FOR UPDATE
    ) AS locked;
    objects := '{}';
    FOR item IN SELECT pair ->> 0 AS thread_id, pair ->> 1 AS owner_id FROM jsonb_array_elements(wanted) AS pair LOOP
        WITH given_up AS (
            UPDATE archives SET kept = false
            WHERE thread_id = item.thread_id AND tenant_id || '' = tenant AND user_id || '' = item.owner_id RETURNING object
        )
        SELECT array_agg(object) INTO archived FROM given_up;
        objects := objects || archived;
        DELETE FROM threads
        WHERE thread_id = item.thread_id AND tenant_id || '' = tenant AND user_id || '' = item.owner_id;
        -- A child has already gone if its parent came earlier in the list.
        IF FOUND OR archived IS NOT NULL
           OR item.thread_id = ANY (live) AND NOT EXISTS (SELECT FROM threads WHERE thread_id = item.thread_id) THEN
            entries := entries || (entry || jsonb_build_object(
                'thread_id', item.thread_id, 'detail', jsonb_build_object('owner_id', item.owner_id)
            ));
        END IF;
    END LOOP;
    erased := record_audit(to_jsonb(entries));
END $$;

-- Gives checkpoints that were here before the gateway an owner. False if the thread has one, or has moved on.
CREATE FUNCTION adopt_thread(item jsonb, payload bytea) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    thread threads;
    stored_id text := item ->> 'stored_id';
    new_id text := item ->> 'thread_id';
    first_at timestamptz;
    last_at timestamptz;
    newest text;
BEGIN
    SELECT min((checkpoint ->> 'ts')::timestamptz), max((checkpoint ->> 'ts')::timestamptz), max(checkpoint_id)
    INTO first_at, last_at, newest FROM checkpoints WHERE thread_id = stored_id AND checkpoint_ns = '';
    IF newest IS DISTINCT FROM item ->> 'checkpoint_id' THEN
        RETURN false;
    END IF;
    INSERT INTO threads (thread_id, tenant_id, user_id, metadata)
    VALUES (new_id, item ->> 'tenant_id', item ->> 'user_id', item -> 'metadata')
    ON CONFLICT DO NOTHING RETURNING * INTO thread;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- The gateway trusts these labels, and the stock saver takes whatever the caller's config has under their names.
    UPDATE checkpoints SET thread_id = new_id,
        metadata = metadata - 'approved' - 'state_version' || jsonb_build_object('graph_id', item -> 'state' -> 'graph_id')
    WHERE thread_id = stored_id;
    -- Nothing says which of the old work was approved, so on a thread that has met a gate all of it counts as such.
    IF (item ->> 'gated')::boolean OR EXISTS (
        SELECT FROM checkpoint_writes WHERE thread_id = stored_id AND channel = '__resume__'
    ) THEN
        UPDATE checkpoints SET metadata = metadata || '{"approved": "work"}'
        WHERE thread_id = new_id AND checkpoint_ns = '' AND checkpoint_id < newest AND metadata ->> 'source' <> 'input';
    END IF;
    IF new_id <> stored_id THEN
        UPDATE checkpoint_blobs SET thread_id = new_id WHERE thread_id = stored_id;
        UPDATE checkpoint_writes SET thread_id = new_id WHERE thread_id = stored_id;
    END IF;
    PERFORM settle_thread(thread, NULL, item -> 'state', payload, 0);
    UPDATE threads SET created_at = first_at, updated_at = last_at, state_updated_at = last_at, arrived_at = now()
    WHERE thread_id = new_id;
    PERFORM record_audit(item -> 'audit');
    RETURN true;
END $$;
