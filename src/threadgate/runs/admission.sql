-- Each function is called as one autocommit statement, so a frozen process holds no lock. Whatever changes a
-- thread's runs locks the thread's row first, and threads in the order of their ids.
-- The planner settings pin index lookups: a plan made while a table was empty would otherwise scan it for ever.

-- The users whose waiting runs will never start, and so take up none of the tenant's room.
CREATE FUNCTION blocked_users(tenant text) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT name FROM blocks WHERE tenant_id = tenant AND kind = 'user');
END $$;

-- Each colleague counts for at most a tenth of the queue, so that one user can fill it only for themselves.
CREATE FUNCTION is_queue_full(tenant text, person text, most bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT count(*) FROM runs WHERE tenant_id = tenant AND status = 'pending') < most THEN
        RETURN false;
    END IF;
    RETURN coalesce(sum(CASE WHEN user_id = person THEN waiting ELSE least(waiting, ceil(most / 10.0)) END), 0) >= most
    FROM (
        SELECT user_id, count(*) AS waiting FROM runs WHERE tenant_id = tenant AND status = 'pending' GROUP BY user_id
    ) AS each WHERE user_id <> ALL ((SELECT blocked_users(tenant))::text[]);
END $$;

-- The quota that one more run would exceed, or NULL. To count runs, the caller holds the tenant's advisory lock.
CREATE FUNCTION exceeded_quota(tenant text, person text, limits jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    quota record;
    whole_tenant boolean;
    used bigint;
    frees_at timestamptz;
    today date := (now() AT TIME ZONE 'UTC')::date;
BEGIN
    FOR quota IN SELECT key AS name, value::bigint AS allowed FROM jsonb_each_text(limits) LOOP
        whole_tenant := starts_with(quota.name, 'tenant_');
        CASE replace(quota.name, 'tenant_', '')
        WHEN 'runs_per_minute' THEN
            SELECT runs, started_at + interval '1 minute' INTO used, frees_at FROM rate_windows
            WHERE tenant_id = tenant AND user_id = CASE WHEN whole_tenant THEN '' ELSE person END
              AND started_at > now() - interval '1 minute';
        WHEN 'concurrent_runs' THEN
            SELECT count(*), NULL INTO used, frees_at FROM runs
            WHERE tenant_id = tenant AND (whole_tenant OR user_id = person)
              AND (status = 'pending' OR status = 'running')
              AND (status = 'running' OR user_id <> ALL ((SELECT blocked_users(tenant))::text[]))
              -- A parent stands for its children while any of them works, and not while they all wait for people.
              AND (SELECT parent_id IS NULL FROM threads WHERE threads.thread_id = runs.thread_id)
              AND (waiting_for IS NULL OR EXISTS (
                  SELECT FROM unnest(family_of(runs.thread_id)) AS member JOIN runs AS work ON work.thread_id = member
                  WHERE (work.status = 'pending' OR work.status = 'running') AND work.waiting_for IS NULL
                    AND member <> runs.thread_id
              ));
        WHEN 'tokens_per_day' THEN
            SELECT sum(input_tokens + output_tokens), (today + 1)::timestamp AT TIME ZONE 'UTC' INTO used, frees_at
            FROM usage WHERE tenant_id = tenant AND day = today AND (whole_tenant OR user_id = person);
        END CASE;
        IF coalesce(used, 0) >= quota.allowed THEN
            RETURN jsonb_build_object('refused', 'quota', 'quota', quota.name, 'allowed', quota.allowed,
                'retry_after', greatest(1, ceil(extract(epoch FROM frees_at - now()))));
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION count_against_rate(tenant text, person text, limits jsonb) RETURNS void LANGUAGE sql AS $$
    INSERT INTO rate_windows AS old
    SELECT tenant, who, now(), 1
    FROM (VALUES (person, 'runs_per_minute'), ('', 'tenant_runs_per_minute')) AS counted (who, quota)
    WHERE limits ? quota
    ON CONFLICT (tenant_id, user_id) DO UPDATE SET
        runs = CASE WHEN old.started_at > now() - interval '1 minute' THEN old.runs + 1 ELSE 1 END,
        started_at = CASE WHEN old.started_at > now() - interval '1 minute' THEN old.started_at ELSE now() END
$$;

-- Accepts an Admission (admission.py), and starts it on its worker if it has one and the thread is free. A refusal
-- changes nothing.
CREATE FUNCTION admit_run(item jsonb, payload bytea) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    run_key uuid := item ->> 'run_id';
    thread_key text := item ->> 'thread_id';
    tenant text := item ->> 'tenant_id';
    person text := item ->> 'user_id';
    strategy text := item ->> 'strategy';
    worker uuid := item ->> 'worker_id';
    graph text := item -> 'stamp' ->> 'graph_id';
    version integer := item ->> 'state_version';
    thread record;
    earlier record;
    found_thread boolean;
    refusal jsonb;
    accepted_at timestamptz;
    new_fence bigint;
    new_stamp text;
BEGIN
    SELECT tenant_id, user_id, parent_id, open_runs, status, temporary, stamp, revision_of(threads) AS revision
    INTO thread FROM threads WHERE thread_id = thread_key FOR NO KEY UPDATE;
    found_thread := FOUND;

    IF item ? 'may_exist' AND EXISTS (SELECT FROM runs WHERE run_id = run_key) THEN
        RETURN jsonb_build_object('created_at', (SELECT created_at FROM runs WHERE run_id = run_key));
    END IF;
    IF item ? 'key' THEN
        PERFORM pg_advisory_xact_lock(hashtextextended(jsonb_build_array(tenant, person, item -> 'key' -> 'key')::text, 1));
        PERFORM FROM idempotency_keys WHERE (tenant_id, user_id, key) = (tenant, person, item -> 'key' ->> 'key');
        IF FOUND THEN
            RETURN '{"refused": "repeated"}';
        END IF;
    END IF;

    IF item ? 'cron' THEN  -- whichever replica gets this lock first fires it
        PERFORM FROM crons WHERE cron_id = (item -> 'cron' ->> 'cron_id')::uuid AND enabled
            AND next_run_date = (item -> 'cron' ->> 'due')::timestamptz FOR NO KEY UPDATE;
        IF NOT FOUND THEN
            RETURN '{"refused": "repeated"}';
        END IF;
    END IF;
    IF NOT found_thread AND (NOT item ? 'create' OR has_checkpoints(thread_key))
       OR found_thread AND (thread.tenant_id, thread.user_id) <> (tenant, item ->> 'owner_id') THEN
        RETURN '{"refused": "no_thread"}';
    END IF;
    IF item ? 'parent_fence' THEN
        -- Locking the parent here would be out of order. Its next writer waits for this row, in `lock_children`.
        PERFORM FROM threads WHERE thread_id = thread.parent_id AND fence = (item ->> 'parent_fence')::bigint;
        IF NOT FOUND THEN
            RETURN '{"refused": "parent_fence"}';
        END IF;
    END IF;
    IF item ? 'votes' THEN
        IF NOT may_cast_votes(thread_key, item -> 'votes', payload) THEN
            RETURN '{"refused": "approval_closed"}';
        END IF;
    END IF;
    IF thread.open_runs > 0 THEN
        IF strategy = 'reject' THEN
            RETURN '{"refused": "busy"}';
        END IF;
        SELECT count(*) FILTER (WHERE status = 'pending') AS waiting, bool_or(start_at <= clock_timestamp()) AS due
        INTO earlier FROM runs WHERE thread_id = thread_key AND (status = 'pending' OR status = 'running');
        IF strategy = 'enqueue' AND earlier.waiting >= (item ->> 'thread_queue')::bigint THEN
            RETURN '{"refused": "thread_queue"}';
        END IF;
        IF earlier.due THEN
            worker := NULL;
        END IF;
    END IF;
    IF found_thread AND thread.stamp IS DISTINCT FROM item -> 'stamp' ->> 'stamp' THEN
        IF stored_state_version(thread_key, graph, NULL) > version THEN
            worker := NULL;  -- a later deploy has migrated the thread, and claim_runs leaves the run to that one
        END IF;
    END IF;
    IF worker IS NULL THEN
        IF is_queue_full(tenant, person, (item ->> 'tenant_queue')::bigint) THEN
            RETURN '{"refused": "tenant_queue"}';
        END IF;
    END IF;
    IF item ? 'limits' THEN
        refusal := exceeded_quota(tenant, person, item -> 'limits');
        IF refusal IS NOT NULL THEN
            RETURN refusal;
        END IF;
    END IF;

    IF NOT found_thread THEN
        INSERT INTO threads (thread_id, tenant_id, user_id, temporary, metadata)
        VALUES (thread_key, tenant, person, item ->> 'create' = 'temporary',
            coalesce(nullif(item -> 'thread_metadata', 'null'), '{}'))
        ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            RETURN admit_run(item - 'create', payload);  -- another request has just made it
        END IF;
    END IF;
    IF item ? 'limits' THEN
        PERFORM count_against_rate(tenant, person, item -> 'limits');
    END IF;
    IF thread.open_runs > 0 AND strategy IN ('interrupt', 'rollback') THEN
        PERFORM cancel_runs(thread_key, NULL, strategy);
    END IF;

    accepted_at := clock_timestamp();  -- read under the thread's lock, so it orders the thread's runs
    UPDATE threads SET
        open_runs = open_runs + 1,
        fence = CASE WHEN worker IS NULL THEN fence ELSE nextval('fences') END,
        graph_id = coalesce(graph_id, graph),
        stamp = CASE WHEN graph_id IS NULL THEN item -> 'stamp' ->> 'stamp' ELSE stamp END,
        metadata = metadata || jsonb_build_object('graph_id', graph, 'assistant_id', item -> 'assistant_id'),
        updated_at = accepted_at
    WHERE thread_id = thread_key RETURNING fence, stamp INTO new_fence, new_stamp;
    INSERT INTO runs (
        run_id, thread_id, tenant_id, user_id, on_behalf_of, graph_id, assistant_id, strategy, metadata, format, kwargs,
        private, webhook, status, worker_id, attempt, started_at, start_at, created_at, updated_at, state_version
    ) VALUES (
        run_key, thread_key, tenant, person, item ->> 'on_behalf_of', graph, (item ->> 'assistant_id')::uuid, strategy,
        item -> 'metadata', (item ->> 'format')::smallint, slice(payload, item -> 'kwargs'),
        slice(payload, item -> 'private'), item ->> 'webhook',
        CASE WHEN worker IS NULL THEN 'pending' ELSE 'running' END, worker, (worker IS NOT NULL)::integer,
        CASE WHEN worker IS NOT NULL THEN accepted_at END,
        accepted_at + make_interval(secs => (item ->> 'delay')::float8), accepted_at, accepted_at, version
    );
    IF item ? 'votes' THEN
        PERFORM cast_votes(thread_key, run_key, item -> 'votes', payload);
    END IF;
    IF item ? 'cron' THEN
        UPDATE crons SET next_run_date = (item -> 'cron' ->> 'following')::timestamptz, last_error = NULL
        WHERE cron_id = (item -> 'cron' ->> 'cron_id')::uuid;
    END IF;
    IF item ? 'audit' THEN
        PERFORM record_audit(item -> 'audit');
    END IF;
    IF item ? 'key' THEN
        PERFORM remember_key(item -> 'key', thread_key);
    END IF;
    RETURN jsonb_build_object(
        'created_at', accepted_at, 'fence', CASE WHEN worker IS NOT NULL THEN new_fence END,
        'thread_status', coalesce(thread.status, 'idle'), 'thread_stamp', new_stamp, 'revision', thread.revision
    );
END $$;

CREATE FUNCTION admit_runs(batch jsonb, payload bytea) RETURNS TABLE (number bigint, result jsonb) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    item jsonb;
BEGIN
    -- Quotas are counted under these locks, so they hold across replicas.
    PERFORM pg_advisory_xact_lock(hashtextextended(tenant, 0)) FROM (
        SELECT DISTINCT value ->> 'tenant_id' AS tenant FROM jsonb_array_elements(batch)
        WHERE value ? 'limits' ORDER BY 1
    ) AS limited;
    FOR item, number IN
        SELECT value, ordinality FROM jsonb_array_elements(batch) WITH ORDINALITY ORDER BY value ->> 'thread_id', 2
    LOOP
        result := admit_run(item, slice(payload, item -> 'part'));
        RETURN NEXT;
    END LOOP;
END $$;

-- Accepts all of the runs or none. After a refusal, that is the only row.
CREATE FUNCTION admit_all_runs(batch jsonb, payload bytea) RETURNS TABLE (number bigint, result jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    results jsonb[];
BEGIN
    SELECT array_agg(one.result ORDER BY one.number) INTO results FROM admit_runs(batch, payload) AS one;
    SELECT position, one INTO number, result FROM unnest(results) WITH ORDINALITY AS each (one, position)
    WHERE one ? 'refused' LIMIT 1;
    IF FOUND THEN
        RAISE SQLSTATE 'TG001';
    END IF;
    RETURN QUERY SELECT position, one FROM unnest(results) WITH ORDINALITY AS each (one, position);
EXCEPTION WHEN SQLSTATE 'TG001' THEN
    RETURN NEXT;
END $$;
