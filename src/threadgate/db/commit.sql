-- Everything that a worker or a state edit writes goes through commit_changes, which checks the fence.
-- Each part may be sent twice, when a connection breaks before its answer.

-- Batches carry all their bytes in one parameter. A row names its part as [offset, length].
CREATE FUNCTION slice(payload bytea, base integer, part jsonb) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT substring(payload FROM base + (part ->> 0)::integer + 1 FOR (part ->> 1)::integer)
$$;

CREATE FUNCTION store_checkpoint_rows(thread text, run uuid, item jsonb, payload bytea, base integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF item ? 'blobs' THEN
        INSERT INTO checkpoint_blobs (thread_id, checkpoint_ns, channel, version, type, blob, run_id)
        SELECT thread, r ->> 0, r ->> 1, r ->> 2, r ->> 3, slice(payload, base, r -> 4), run
        FROM jsonb_array_elements(item -> 'blobs') AS r
        ON CONFLICT DO NOTHING;
    END IF;
    IF item ? 'writes' THEN
        INSERT INTO checkpoint_writes
            (thread_id, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob, run_id)
        SELECT thread, r ->> 0, r ->> 1, r ->> 2, r ->> 3, (r ->> 4)::integer, r ->> 5, r ->> 6,
            slice(payload, base, r -> 7), run
        FROM jsonb_array_elements(item -> 'writes') AS r
        ON CONFLICT DO NOTHING;
    END IF;
    IF item ? 'marks' THEN  -- a task's interrupt, answers or error, which replace earlier ones
        INSERT INTO checkpoint_writes AS old
            (thread_id, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob, run_id)
        SELECT thread, r ->> 0, r ->> 1, r ->> 2, r ->> 3, (r ->> 4)::integer, r ->> 5, r ->> 6,
            slice(payload, base, r -> 7), run
        FROM jsonb_array_elements(item -> 'marks') AS r
        ON CONFLICT (thread_id, checkpoint_ns, checkpoint_id, task_id, idx) DO UPDATE
        SET channel = excluded.channel, type = excluded.type, blob = excluded.blob, run_id = excluded.run_id
        WHERE old.blob <> excluded.blob;  -- an unchanged row is not this run's to roll back
    END IF;
    IF item ? 'checkpoints' THEN
        INSERT INTO checkpoints (thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint, metadata, run_id)
        SELECT thread, r ->> 0, r ->> 1, r ->> 2, r -> 3, r -> 4, run
        FROM jsonb_array_elements(item -> 'checkpoints') AS r
        ON CONFLICT (thread_id, checkpoint_ns, checkpoint_id) DO UPDATE
        SET checkpoint = excluded.checkpoint, metadata = excluded.metadata;
    END IF;
END $$;

-- Records where the thread now stands, with one open approval for each gate that it stands at.
CREATE FUNCTION settle_thread(thread threads, run uuid, state jsonb, payload bytea, base integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF thread.status <> 'idle' THEN
        PERFORM close_approvals(thread.thread_id, coalesce(state -> 'gates', '[]'));
    END IF;
    IF state ? 'gates' AND NOT thread.temporary THEN
        INSERT INTO approvals (
            thread_id, tenant_id, owner_id, requested_run_id, graph_id, assistant_id, kind, node, checkpoint_id,
            interrupt_id, carries, requested_by, webhook, value, response_schema, pinned, expires_at
        )
        SELECT thread.thread_id, thread.tenant_id, thread.user_id, run, graph_id, assistant_id, kind, node,
            checkpoint_id, interrupt_id, carries, requested_by, webhook, slice(payload, base, value),
            slice(payload, base, response_schema), slice(payload, base, pinned), now() + make_interval(secs => lifetime)
        FROM jsonb_to_recordset(state -> 'gates') AS gate (
            graph_id text, assistant_id uuid, kind text, node text, checkpoint_id text, interrupt_id text, carries text,
            requested_by text, webhook text, value jsonb, response_schema jsonb, pinned jsonb, lifetime float8
        )
        ON CONFLICT DO NOTHING;
    END IF;
    UPDATE threads SET
        status = state ->> 'status', error = nullif(state -> 'error', 'null'), last_run_id = run,
        graph_id = coalesce(state ->> 'graph_id', graph_id),
        state_values = slice(payload, base, state -> 'values'), interrupts = slice(payload, base, state -> 'interrupts'),
        updated_at = now(), state_updated_at = now(),
        open_runs = open_runs - (run IS NOT NULL)::integer, fence = nextval('fences')
    WHERE thread_id = thread.thread_id;
END $$;

CREATE FUNCTION finish_run(thread threads, run uuid, ending jsonb, payload bytea, base integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF thread.status <> 'idle' THEN
        PERFORM reopen_unused_decisions(thread.thread_id, run);
    END IF;
    IF ending ? 'state' THEN
        PERFORM settle_thread(thread, run, ending -> 'state', payload, base);
    ELSE  -- the run did not touch the thread
        UPDATE threads SET open_runs = open_runs - 1, fence = nextval('fences'), updated_at = now(),
            status = coalesce(ending ->> 'thread_status', status),
            error = CASE WHEN ending ? 'thread_status' THEN nullif(ending -> 'error', 'null') ELSE error END
        WHERE thread_id = thread.thread_id;
    END IF;
    IF ending ? 'delete' THEN
        DELETE FROM runs WHERE run_id = run;
    ELSE
        UPDATE runs SET
            status = ending ->> 'status', error = nullif(ending -> 'error', 'null'), private = NULL, worker_id = NULL,
            checkpoint_id = ending ->> 'checkpoint_id', last_event_id = (ending ->> 'last_event_id')::bigint,
            events_kept = (ending ->> 'last_event_id')::bigint > 0, updated_at = now()
        WHERE run_id = run;
    END IF;
    IF thread.temporary THEN
        PERFORM erase_checkpoints(thread.thread_id);
        UPDATE threads SET discard_at = now() + make_interval(secs => (ending ->> 'linger')::float8)
        WHERE thread_id = thread.thread_id;
    END IF;
END $$;

-- Returns, for each item: whether it held the fence, the cancel that its run has been asked for, and whether other
-- runs wait on its thread.
CREATE FUNCTION commit_changes(batch jsonb, payload bytea)
RETURNS TABLE (number bigint, held boolean, cancel_action text, others_wait boolean) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    item jsonb;
    thread threads;
    run uuid;
    worker uuid;
    base integer;
    used jsonb[] := '{}';
BEGIN
    FOR item, number IN
        SELECT value, ordinality FROM jsonb_array_elements(batch) WITH ORDINALITY ORDER BY value ->> 'thread_id', 2
    LOOP
        run := item ->> 'run_id';
        base := item ->> 'base';
        -- Without the lock, these writes could land after a takeover or a deletion has committed.
        SELECT * INTO thread FROM threads WHERE thread_id = item ->> 'thread_id' FOR NO KEY UPDATE;
        held := FOUND AND thread.fence = (item ->> 'fence')::bigint;
        others_wait := thread.open_runs > 1;
        cancel_action := NULL;
        IF held THEN
            SELECT cancel, worker_id INTO cancel_action, worker FROM runs WHERE run_id = run;
            IF item ? 'begin' THEN
                UPDATE approvals SET open = false, pinned = NULL
                WHERE thread_id = thread.thread_id AND open AND run_id = run;
                IF (item -> 'begin' ->> 'supersede')::boolean THEN
                    PERFORM close_approvals(thread.thread_id, '[]');
                END IF;
                UPDATE runs SET begun = true, broken = false, approved = item -> 'begin' ->> 'approved'
                WHERE run_id = run;
            END IF;
            PERFORM store_checkpoint_rows(thread.thread_id, run, item, payload, base);
            IF item ? 'stamp' THEN
                UPDATE threads SET graph_id = item ->> 'graph_id', stamp = item ->> 'stamp',
                    state_version = (item ->> 'state_version')::integer
                WHERE thread_id = thread.thread_id;
            END IF;
            IF item ? 'effects' THEN
                INSERT INTO effects SELECT thread.thread_id, r ->> 0, (r ->> 1)::integer, (r ->> 2)::boolean, r ->> 3,
                    slice(payload, base, r -> 4)
                FROM jsonb_array_elements(item -> 'effects') AS r
                ON CONFLICT (thread_id, effect_id) DO UPDATE
                SET tries = excluded.tries, in_doubt = excluded.in_doubt, type = excluded.type, result = excluded.result,
                    inherited = false;
            END IF;
            IF item ? 'roll_back' THEN
                UPDATE threads SET stamp = NULL WHERE thread_id = thread.thread_id;
                DELETE FROM checkpoints WHERE thread_id = thread.thread_id AND run_id = run;
                DELETE FROM checkpoint_blobs WHERE thread_id = thread.thread_id AND run_id = run;
                DELETE FROM checkpoint_writes WHERE thread_id = thread.thread_id AND run_id = run;
            END IF;
            IF item ? 'erase' THEN
                PERFORM erase_checkpoints(thread.thread_id);
            END IF;
            IF item ? 'events' THEN
                INSERT INTO run_events SELECT run, (r ->> 0)::bigint, slice(payload, base, r -> 1)
                FROM jsonb_array_elements(item -> 'events') AS r ON CONFLICT DO NOTHING;
            END IF;
            IF item ? 'audit' THEN
                PERFORM record_audit(item -> 'audit');
            END IF;
            IF item ? 'key' THEN
                INSERT INTO idempotency_keys SELECT tenant_id, user_id, key, digest, thread.thread_id, created_id
                FROM jsonb_populate_record(NULL::idempotency_keys, item -> 'key') ON CONFLICT DO NOTHING;
            END IF;
            IF item ? 'usage' THEN
                used := used || (item -> 'usage');
            END IF;
            IF item ? 'state' THEN
                PERFORM settle_thread(thread, NULL, item -> 'state', payload, base);
            ELSIF item ? 'release' THEN
                PERFORM requeue_run(run, worker, (item ->> 'release')::boolean, false);
                UPDATE runs SET waiting_for = ARRAY(SELECT jsonb_array_elements_text(item -> 'waiting_for'))
                WHERE run_id = run AND item ? 'waiting_for';
            -- A rollback that was promised to a client outranks an ending that the worker reached meanwhile.
            ELSIF item ? 'finish' AND (cancel_action IS DISTINCT FROM 'rollback' OR item -> 'finish' ? 'delete') THEN
                PERFORM finish_run(thread, run, item -> 'finish', payload, base);
            END IF;
        END IF;
        RETURN NEXT;
    END LOOP;
    IF cardinality(used) > 0 THEN  -- last and in key order, so that two replicas cannot deadlock here
        INSERT INTO usage AS old
        SELECT u ->> 0, (now() AT TIME ZONE 'UTC')::date, u ->> 1, u ->> 2,
            sum((u ->> 3)::bigint), sum((u ->> 4)::bigint), sum((u ->> 5)::bigint)
        FROM unnest(used) AS u GROUP BY 1, 3, 4 ORDER BY 1, 3, 4
        ON CONFLICT (tenant_id, day, user_id, graph_id) DO UPDATE SET runs = old.runs + excluded.runs,
            input_tokens = old.input_tokens + excluded.input_tokens,
            output_tokens = old.output_tokens + excluded.output_tokens;
    END IF;
END $$;
