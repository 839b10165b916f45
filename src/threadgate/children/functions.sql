-- The parent's child for this key, made if need be. NULL if it would lie too deep.
CREATE FUNCTION child_thread(parent text, held_fence bigint, key text, max_depth integer) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM require_fence(parent, held_fence);
    INSERT INTO threads (thread_id, tenant_id, user_id, parent_id, child_key, ancestors, metadata)
    SELECT gen_random_uuid(), tenant_id, user_id, parent, key, ancestors || parent,
        jsonb_build_object('parent_thread_id', parent, 'child_key', key)
    FROM threads WHERE thread_id = parent AND coalesce(cardinality(ancestors), 0) < max_depth
    ON CONFLICT DO NOTHING;
    RETURN (SELECT thread_id FROM threads WHERE parent_id = parent AND child_key = key);
END $$;

CREATE FUNCTION is_unsettled(thread text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM threads WHERE thread_id = thread AND open_runs > 0)
        OR EXISTS (SELECT FROM approvals WHERE thread_id = thread AND open AND approval_status(status, expires_at) = 'pending')
$$;

-- Where one call of a parent stands. Its first run has the id `call`, and each that brings its input names it.
CREATE FUNCTION child_status(thread text, call uuid) RETURNS TABLE (
    needs_input boolean, unsettled boolean, running boolean, open_run text, started_by text, checkpoint_id text,
    labels jsonb, failure text
) LANGUAGE sql STABLE AS $$
    SELECT threads.status = 'idle' OR asked.call_id IS DISTINCT FROM call::text
            OR NOT EXISTS (SELECT FROM runs WHERE run_id = head.run_id AND created_at >= asked.created_at),
        is_unsettled(thread), newest.status = 'running',
        CASE WHEN newest.status IN ('pending', 'running') THEN newest.run_id::text END,
        (SELECT metadata ->> 'parent_run_id' FROM runs WHERE run_id = call), head.checkpoint_id, head.metadata,
        CASE
            WHEN asked.call_id IS DISTINCT FROM call::text THEN 'cancelled'
            WHEN newest.error IS NOT NULL THEN newest.error ->> 'code'
            WHEN head.metadata ? '__rejected__' THEN 'rejected'
            WHEN newest.status <> 'success' OR threads.status <> 'idle' THEN 'cancelled'
        END
    FROM threads LEFT JOIN LATERAL (
        SELECT * FROM runs WHERE thread_id = thread ORDER BY runs.status = 'running' DESC, created_at DESC LIMIT 1
    ) AS newest ON true LEFT JOIN LATERAL (
        SELECT metadata ->> 'parent_call_id' AS call_id, created_at FROM runs
        WHERE thread_id = thread AND metadata ? 'parent_call_id' ORDER BY created_at DESC LIMIT 1
    ) AS asked ON true LEFT JOIN LATERAL (
        SELECT checkpoint_id, run_id, metadata FROM checkpoints WHERE thread_id = thread AND checkpoint_ns = ''
        ORDER BY checkpoint_id DESC LIMIT 1
    ) AS head ON true
    WHERE threads.thread_id = thread
$$;

-- A chore, not a trigger: a child that locked its parent's rows could deadlock with a cancel.
CREATE FUNCTION wake_parents() RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    UPDATE runs SET waiting_for = NULL, waited = coalesce(waited, '0') + (now() - updated_at)
    WHERE run_id = ANY (ARRAY(
        SELECT run_id FROM runs WHERE waiting_for IS NOT NULL
          AND EXISTS (SELECT FROM unnest(waiting_for) AS child WHERE NOT is_unsettled(child))
        FOR NO KEY UPDATE SKIP LOCKED
    ));
END $$;

-- Locks and returns the threads below `parent`, for the writer that holds its fence. A run that an earlier writer is
-- starting on one of them is either seen after this, or refused by `admit_run`.
CREATE FUNCTION lock_children(parent text, held_fence bigint) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    family text[] := family_of(parent);
BEGIN
    IF cardinality(family) > 1 THEN
        -- In the order of their ids, as a group commit locks them.
        PERFORM FROM threads WHERE thread_id = ANY (family) ORDER BY thread_id FOR NO KEY UPDATE;
        PERFORM require_fence(parent, held_fence);
    END IF;
    RETURN family[2:];
END $$;

-- Ends all that the threads below this one are running or waiting for.
CREATE FUNCTION cancel_children(parent text, held_fence bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    below text[] := lock_children(parent, held_fence);
    child text;
BEGIN
    FOR child IN SELECT thread_id FROM unnest(below) AS thread_id WHERE is_unsettled(thread_id) LOOP
        PERFORM cancel_runs(child, NULL, 'interrupt');
        PERFORM close_approvals(child, NULL);
        DELETE FROM pauses WHERE thread_id = child;
        DELETE FROM tickets WHERE thread_id = child;
    END LOOP;
END $$;

-- Deletes what the threads below `parent` have done for its run. Returns those that still have a state, each under a
-- new fence, for the caller to put its values on the row. Repeating it returns those for which that is still to do.
CREATE FUNCTION roll_back_children(parent text, held_fence bigint, run uuid) RETURNS SETOF threads LANGUAGE plpgsql AS $$
DECLARE
    below text[] := lock_children(parent, held_fence);
    callers text[] := ARRAY[run::text];
    child text;
    undone uuid[];
BEGIN
    IF is_held(parent) THEN
        RETURN;
    END IF;
    FOREACH child IN ARRAY below LOOP
        -- Only its parent moves a child, so all that follows the first call belongs to this run.
        undone := ARRAY(SELECT run_id FROM runs WHERE thread_id = child AND created_at >= (
            SELECT min(created_at) FROM runs WHERE thread_id = child AND metadata ->> 'parent_run_id' = ANY (callers)
              AND created_at >= (SELECT started_at FROM runs WHERE run_id = run)  -- a decision can carry any metadata
        ));
        callers := callers || undone::text[];
        -- If it has been pruned since, its earlier state is gone, and it would be left with none.
        CONTINUE WHEN undone = '{}' OR EXISTS (
            SELECT FROM checkpoints WHERE thread_id = child AND checkpoint_ns = '' AND run_id = ANY (undone)
              AND (checkpoint ?| '{pruned,parent_pruned}' OR parent_checkpoint_id IS NULL AND metadata ->> 'step' <> '-1')
        );
        -- A run whose user has been erased has left only its checkpoints.
        undone := undone || ARRAY(SELECT DISTINCT run_id FROM checkpoints WHERE thread_id = child AND checkpoint_id > (
            SELECT min(checkpoint_id) FROM checkpoints WHERE thread_id = child AND run_id = ANY (undone)
        ));
        PERFORM roll_back_checkpoints(child, undone);
        PERFORM close_approvals(child, NULL);
        DELETE FROM pauses WHERE thread_id = child;
        DELETE FROM tickets WHERE thread_id = child;
        DELETE FROM runs WHERE thread_id = child AND run_id = ANY (undone);
        UPDATE threads SET fence = nextval('fences'), open_runs = 0, status = 'idle', error = NULL, last_run_id = NULL,
            state_values = NULL, interrupts = NULL
        WHERE thread_id = child;
        PERFORM delete_unused_pieces(child);
    END LOOP;
    RETURN QUERY UPDATE threads SET fence = nextval('fences')
    WHERE thread_id = ANY (below) AND state_values IS NULL AND open_runs = 0 AND has_checkpoints(thread_id) RETURNING *;
END $$;
