-- When a thread or a child was last used, and why retention may not take it, if it may not.
CREATE FUNCTION activity_of(root text, OUT active_at timestamptz, OUT kept_for text) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    family text[] := family_of(root);
BEGIN
    SELECT max(greatest(updated_at, arrived_at)),
        CASE WHEN bool_or(held_at IS NOT NULL) THEN 'hold' WHEN bool_or(open_runs > 0) THEN 'run' END
    INTO active_at, kept_for FROM threads WHERE thread_id = ANY (family);
    IF kept_for IS NULL AND EXISTS (
        SELECT FROM approvals WHERE thread_id = ANY (family) AND open
          AND approval_status(status, expires_at) = 'pending' AND (
            NOT is_question(kind)
            OR EXISTS (SELECT FROM pauses WHERE thread_id = approvals.thread_id AND ticket_id IS NOT NULL)
          )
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

CREATE OR REPLACE FUNCTION refuse_to_delete_held_thread() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.held_at IS NOT NULL OR is_held(OLD.thread_id) THEN
        RAISE restrict_violation USING MESSAGE = 'the thread is on legal hold', DETAIL = OLD.thread_id;
    END IF;
    RETURN OLD;
END $$;

-- Estimates what a thread and its children hold, from the columns that db/thread_tables.py names.
-- pg_column_size reads a large value's stored size without fetching the value.
CREATE FUNCTION stored_bytes(root text) RETURNS bigint LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    family text[] := family_of(root);
    row_and_index constant integer := 250;
BEGIN
    RETURN (SELECT coalesce(sum(row_and_index + size), 0) FROM ({{size_query}}) AS stored (size));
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

-- Changes whenever a row that these threads' archive would hold is written or deleted, whoever does that.
CREATE FUNCTION archive_version(family text[]) RETURNS text LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN (SELECT sum(hashtextextended(written::text, 0)) FROM ({{versions_query}}) AS stored (written));
END $$;

-- The last check of a sweep, under the locks of the thread and its children. Returns the threads that it deleted.
-- Each item has the marked_at that the sweep saw and, with an archive, the object and the `archive_version` before it.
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
        SELECT * FROM jsonb_to_recordset(batch) AS (thread_id text, marked_at timestamptz, object text, version text)
    LOOP
        family := family_of(item.thread_id);
        locked := ARRAY(SELECT thread_id FROM threads WHERE thread_id = ANY (family) FOR UPDATE SKIP LOCKED);
        CONTINUE WHEN NOT locked @> family;
        SELECT tenant_id, user_id, mark_reason INTO thread FROM threads, activity_of(thread_id)
        WHERE thread_id = item.thread_id AND marked_at IS NOT DISTINCT FROM item.marked_at
          AND marked_for = active_at AND kept_for IS NULL;
        CONTINUE WHEN NOT FOUND;
        IF item.object IS NOT NULL THEN
            -- The object would lack what was written since, or bring back what was revoked or erased.
            CONTINUE WHEN archive_version(family) IS DISTINCT FROM item.version;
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
