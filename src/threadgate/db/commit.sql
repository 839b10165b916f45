-- Everything that a worker or a state edit writes goes through commit_changes, which checks the fence. Its items are
-- the dataclasses of changes.py. Each may be sent twice, when a connection breaks before its answer.

-- The bytes that packing.py put at [offset, length].
CREATE FUNCTION slice(payload bytea, part jsonb) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT substring(payload FROM (part ->> 0)::integer + 1 FOR (part ->> 1)::integer)
$$;

-- It changes with every writer. The fence alone could repeat after a failover has lost its last numbers.
CREATE FUNCTION revision_of(thread threads) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT thread.fence::text || ' ' || thread.last_run_id::text
$$;

CREATE FUNCTION store_checkpoint_rows(thread text, run uuid, item jsonb, payload bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF item ? 'pieces' THEN
        PERFORM store_pieces(thread, item -> 'pieces', payload);
    END IF;
    IF item ? 'blobs' THEN
        INSERT INTO checkpoint_blobs (thread_id, checkpoint_ns, channel, version, type, blob, run_id)
        SELECT thread, r ->> 'checkpoint_ns', r ->> 'channel', r ->> 'version', r ->> 'type',
            slice(payload, r -> 'blob'), run
        FROM jsonb_array_elements(item -> 'blobs') AS r
        ON CONFLICT DO NOTHING;
    END IF;
    IF item ? 'writes' THEN
        INSERT INTO checkpoint_writes
            (thread_id, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob, run_id)
        SELECT thread, r ->> 'checkpoint_ns', r ->> 'checkpoint_id', r ->> 'task_id', r ->> 'task_path',
            (r ->> 'idx')::integer, r ->> 'channel', r ->> 'type', slice(payload, r -> 'blob'), run
        FROM jsonb_array_elements(item -> 'writes') AS r
        ON CONFLICT DO NOTHING;
    END IF;
    IF item ? 'task_states' THEN
        INSERT INTO checkpoint_writes AS old
            (thread_id, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob, run_id)
        SELECT thread, r ->> 'checkpoint_ns', r ->> 'checkpoint_id', r ->> 'task_id', r ->> 'task_path',
            (r ->> 'idx')::integer, r ->> 'channel', r ->> 'type', slice(payload, r -> 'blob'), run
        FROM jsonb_array_elements(item -> 'task_states') AS r
        ON CONFLICT (thread_id, checkpoint_ns, checkpoint_id, task_id, idx) DO UPDATE
        SET channel = excluded.channel, type = excluded.type, blob = excluded.blob, run_id = excluded.run_id
        WHERE old.blob <> excluded.blob;  -- an unchanged row is not this run's to roll back
    END IF;
    IF item ? 'checkpoints' THEN
        INSERT INTO checkpoints (thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint, metadata, run_id)
        SELECT thread, r ->> 'checkpoint_ns', r ->> 'checkpoint_id', r ->> 'parent_checkpoint_id', r -> 'checkpoint',
            r -> 'metadata', run
        FROM jsonb_array_elements(item -> 'checkpoints') AS r
        ON CONFLICT (thread_id, checkpoint_ns, checkpoint_id) DO UPDATE
        SET checkpoint = excluded.checkpoint, metadata = excluded.metadata;
    END IF;
END $$;

CREATE FUNCTION roll_back_checkpoints(thread text, undone uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- It now equals no graph's stamp, and still leads to the types that the state was written with.
    UPDATE threads SET stamp = rtrim(stamp, '?') || '?' WHERE thread_id = thread;
    DELETE FROM checkpoints WHERE thread_id = thread AND run_id = ANY (undone);
    DELETE FROM checkpoint_blobs WHERE thread_id = thread AND run_id = ANY (undone);
    DELETE FROM checkpoint_writes WHERE thread_id = thread AND run_id = ANY (undone);
END $$;

-- Records where the thread now stands. `state` is a ThreadState.
CREATE FUNCTION settle_thread(thread threads, run uuid, state jsonb, payload bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF thread.status <> 'idle' OR state ->> 'status' <> 'idle' THEN
        PERFORM replace_pause(thread, run, nullif(state -> 'pause', 'null'), (state ->> 'new_ticket_id')::uuid, payload);
    END IF;
    UPDATE threads SET
        status = state ->> 'status', error = nullif(state -> 'error', 'null'), last_run_id = run,
        graph_id = coalesce(state ->> 'graph_id', graph_id),
        state_values = slice(payload, state -> 'values'), interrupts = slice(payload, state -> 'interrupts'),
        updated_at = now(), state_updated_at = now(),
        open_runs = open_runs - (run IS NOT NULL)::integer, fence = nextval('fences'), fence_held_until = NULL
    WHERE thread_id = thread.thread_id;
END $$;

-- `finish` is a Finish.
CREATE FUNCTION finish_run(thread threads, run uuid, finish jsonb, payload bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    failed boolean := finish -> 'marks_thread_failed';
BEGIN
    IF thread.status <> 'idle' THEN
        PERFORM reopen_unused_decisions(thread.thread_id, run);
    END IF;
    IF finish -> 'state' <> 'null' THEN
        PERFORM settle_thread(thread, run, finish -> 'state', payload);
    ELSE
        UPDATE threads SET open_runs = open_runs - 1, fence = nextval('fences'), updated_at = now(),
            status = CASE WHEN failed THEN 'error' ELSE status END,
            error = CASE WHEN failed THEN nullif(finish -> 'error', 'null') ELSE error END
        WHERE thread_id = thread.thread_id;
    END IF;
    IF (finish -> 'delete')::boolean THEN
        DELETE FROM runs WHERE run_id = run;
    ELSE
        UPDATE runs SET
            status = finish ->> 'status', error = nullif(finish -> 'error', 'null'), private = NULL, worker_id = NULL,
            checkpoint_id = finish ->> 'checkpoint_id', last_event_id = (finish ->> 'last_event_id')::bigint,
            private_keys = nullif(finish -> 'private_keys', 'null'),
            events_kept = (finish ->> 'last_event_id')::bigint > 0, updated_at = now()
        WHERE run_id = run;
    END IF;
    IF thread.temporary THEN
        PERFORM erase_checkpoints(thread.thread_id);
        UPDATE threads SET discard_at = now() + make_interval(secs => (finish ->> 'linger')::float8)
        WHERE thread_id = thread.thread_id;
    END IF;
    IF thread.temporary OR (finish -> 'delete')::boolean OR (finish -> 'erased')::boolean THEN
        PERFORM delete_unused_pieces(thread.thread_id);
    END IF;
END $$;

-- Returns, for each item: whether it held the fence, the cancel that its run has been asked for, whether the run has
-- begun, whether other runs wait on its thread, and the revision that a finished run has left the thread at.
CREATE FUNCTION commit_changes(batch jsonb, payloads bytea)
RETURNS TABLE (
    number bigint, held boolean, cancel_action text, has_begun boolean, others_wait boolean, revision text
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    item jsonb;
    payload bytea;
    thread threads;
    run uuid;
    worker uuid;
    this_commit bigint[];
    is_new boolean;
    used jsonb[] := '{}';
BEGIN
    FOR item, number IN
        SELECT value, ordinality FROM jsonb_array_elements(batch) WITH ORDINALITY ORDER BY value ->> 'thread_id', 2
    LOOP
        run := item ->> 'run_id';
        payload := slice(payloads, item -> 'part');
        -- Without the lock, these writes could land after a takeover or a deletion has committed.
        SELECT * INTO thread FROM threads WHERE thread_id = item ->> 'thread_id' FOR NO KEY UPDATE;
        held := FOUND AND thread.fence = (item ->> 'fence')::bigint;
        others_wait := thread.open_runs > 1;
        cancel_action := NULL;
        revision := NULL;
        IF held THEN
            this_commit := ARRAY[thread.fence, (item ->> 'serial')::bigint];
            SELECT cancel, worker_id, begun, counted_up_to < this_commit INTO cancel_action, worker, has_begun, is_new
            FROM runs WHERE run_id = run;
            IF item ? 'ask' AND NOT EXISTS (
                SELECT FROM approvals WHERE thread_id = thread.thread_id AND requested_run_id = run
            ) THEN
                PERFORM open_approvals(thread, run, item -> 'ask', payload);
                PERFORM cast_votes(thread.thread_id, run, item -> 'votes', payload);
            END IF;
            IF item ? 'begin' THEN
                has_begun := begin_run(thread.thread_id, run, has_begun, item -> 'begin');
            END IF;
            PERFORM store_checkpoint_rows(thread.thread_id, run, item, payload);
            IF item ? 'stamp' THEN
                UPDATE threads SET graph_id = item -> 'stamp' ->> 'graph_id', stamp = item -> 'stamp' ->> 'stamp'
                WHERE thread_id = thread.thread_id;
            END IF;
            IF item ? 'effects' THEN
                INSERT INTO effects
                SELECT thread.thread_id, r ->> 'effect_id', (r ->> 'tries')::integer, (r -> 'in_doubt')::boolean,
                    r ->> 'type', slice(payload, r -> 'result')
                FROM jsonb_array_elements(item -> 'effects') AS r
                ON CONFLICT (thread_id, effect_id) DO UPDATE
                SET tries = excluded.tries, in_doubt = excluded.in_doubt, type = excluded.type, result = excluded.result,
                    inherited = false;
            END IF;
            IF item ? 'roll_back' THEN
                PERFORM roll_back_checkpoints(thread.thread_id, ARRAY[run]);
            END IF;
            IF item ? 'erase' THEN
                PERFORM erase_checkpoints(thread.thread_id);
            END IF;
            IF item ? 'events' THEN
                INSERT INTO run_events SELECT run, (r ->> 'last_id')::bigint, slice(payload, r -> 'frames'),
                    slice(payload, r -> 'reference'), (r ->> 'reference_at')::integer
                FROM jsonb_array_elements(item -> 'events') AS r ON CONFLICT DO NOTHING;
            END IF;
            IF item ? 'audit' AND is_new IS NOT FALSE THEN
                PERFORM record_audit(item -> 'audit');
            END IF;
            IF item ? 'key' THEN
                PERFORM remember_key(item -> 'key', thread.thread_id);
            END IF;
            IF item ? 'usage' AND is_new IS NOT FALSE THEN
                used := used || (item -> 'usage');
            END IF;
            IF item ? 'state' THEN
                PERFORM settle_thread(thread, NULL, item -> 'state', payload);
            ELSIF item ? 'release' THEN
                PERFORM requeue_run(run, worker, (item -> 'release' -> 'mid_node')::boolean, false);
                UPDATE runs SET waiting_for = ARRAY(SELECT jsonb_array_elements_text(item -> 'release' -> 'waiting_for'))
                WHERE run_id = run AND item -> 'release' -> 'waiting_for' <> 'null';
            -- A rollback that was promised to a client outranks an ending that the worker reached meanwhile.
            ELSIF item ? 'finish'
                  AND (cancel_action IS DISTINCT FROM 'rollback' OR (item -> 'finish' -> 'delete')::boolean) THEN
                PERFORM finish_run(thread, run, item -> 'finish', payload);
                SELECT revision_of(threads) INTO revision FROM threads WHERE thread_id = thread.thread_id;
            -- The other branches end the fence, which refuses a second sending.
            ELSIF (item ? 'audit' OR item ? 'usage') AND is_new IS NOT FALSE THEN
                UPDATE runs SET counted_up_to = this_commit WHERE run_id = run;
            END IF;
        END IF;
        RETURN NEXT;
    END LOOP;
    IF cardinality(used) > 0 THEN  -- last and in key order, so that two replicas cannot deadlock here
        INSERT INTO usage AS old
        SELECT u ->> 'tenant_id', (now() AT TIME ZONE 'UTC')::date, u ->> 'user_id', u ->> 'graph_id',
            sum((u ->> 'runs')::bigint), sum((u ->> 'input_tokens')::bigint), sum((u ->> 'output_tokens')::bigint)
        FROM unnest(used) AS u GROUP BY 1, 3, 4 ORDER BY 1, 3, 4
        ON CONFLICT (tenant_id, day, user_id, graph_id) DO UPDATE SET runs = old.runs + excluded.runs,
            input_tokens = old.input_tokens + excluded.input_tokens,
            output_tokens = old.output_tokens + excluded.output_tokens;
    END IF;
END $$;
