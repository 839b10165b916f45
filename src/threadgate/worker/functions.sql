CREATE FUNCTION is_next_on_its_thread(run uuid, thread text, due_at timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM runs WHERE thread_id = thread AND status = 'running')
       AND NOT EXISTS (
           SELECT FROM runs WHERE thread_id = thread AND status = 'pending' AND (start_at, run_id) < (due_at, run)
       );
END $$;

-- The user with the fewest running runs comes first, and among equals the one who has waited longest.
CREATE FUNCTION users_with_due_runs(tenant text) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE waiting AS (  -- steps from user to user, however many runs each has
        (SELECT user_id, start_at FROM runs WHERE status = 'pending' AND tenant_id = tenant ORDER BY 1, 2 LIMIT 1)
        UNION ALL
        SELECT following.* FROM waiting, LATERAL (
            SELECT user_id, start_at FROM runs
            WHERE status = 'pending' AND tenant_id = tenant AND user_id > waiting.user_id ORDER BY 1, 2 LIMIT 1
        ) AS following
    )
    SELECT user_id FROM waiting WHERE start_at <= now() ORDER BY (
        SELECT count(*) FROM runs WHERE status = 'running' AND tenant_id = tenant AND user_id = waiting.user_id
    ), start_at;
END $$;

-- Starts up to `room` waiting runs on a worker. The tenant with the fewest running runs goes first, and within it the
-- user with the fewest. It passes over `passed_tenants`, and the users that `passed_users` lists by tenant.
CREATE FUNCTION claim_runs(
    worker uuid, graphs text[], room integer, last_try integer, newest_format integer,
    passed_tenants text[] DEFAULT '{}', passed_users jsonb DEFAULT '{}', only_threads text[] DEFAULT NULL
)
RETURNS TABLE (
    run_id uuid, thread_id text, graph_id text, assistant_id uuid, metadata jsonb, format smallint, kwargs bytea,
    private bytea, attempt integer, crashes integer, breaks integer, broken boolean, begun boolean, authority jsonb,
    cancel text, seconds_used float8, seconds_waited float8, last_event_id bigint, fence bigint,
    thread_status text, thread_stamp text, revision text
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    candidate record;
    thread record;
    versions jsonb := (SELECT state_versions FROM workers WHERE worker_id = worker);
    needed integer;
BEGIN
    FOR candidate IN
        WITH RECURSIVE waiting (tenant_id) AS (  -- steps from tenant to tenant, however many runs each has
            SELECT min(tenant_id) FROM runs WHERE status = 'pending'
            UNION ALL
            SELECT (SELECT min(tenant_id) FROM runs WHERE status = 'pending' AND tenant_id > waiting.tenant_id)
            FROM waiting WHERE tenant_id IS NOT NULL
        ), load AS MATERIALIZED (
            SELECT tenant_id, (SELECT count(*) FROM runs WHERE status = 'running' AND tenant_id = waiting.tenant_id)
                AS running, random() AS luck
            FROM waiting WHERE tenant_id IS NOT NULL AND tenant_id <> ALL (passed_tenants)
              AND (SELECT true FROM runs
                   WHERE status = 'pending' AND tenant_id = waiting.tenant_id AND start_at <= now() LIMIT 1)
        )
        SELECT due.* FROM load, LATERAL (
            SELECT own.*, row_number() OVER () AS in_line FROM users_with_due_runs(load.tenant_id) AS person, LATERAL (
                SELECT run_id, thread_id, graph_id, state_version, start_at, crashes FROM runs
                WHERE status = 'pending' AND (tenant_id, user_id) = (load.tenant_id, person)
                  AND start_at <= now() AND graph_id = ANY (graphs)
                  AND (only_threads IS NULL OR thread_id = ANY (only_threads))
                  AND format <= newest_format  -- a later release's run waits for a replica of that release
                  -- So does a later deploy's. If none is back in ten minutes, it was rolled back, and the drift guard
                  -- decides.
                  AND (state_version <= coalesce((versions ->> graph_id)::integer, 1)
                       OR greatest(start_at, updated_at) < now() - interval '10 minutes'
                          AND NOT is_version_served(graph_id, state_version))
                  AND (child_versions IS NULL OR NOT EXISTS (
                      SELECT FROM jsonb_each_text(child_versions) AS child
                      WHERE child.value::integer > coalesce((versions ->> child.key)::integer, 1)
                        AND is_version_served(child.key, child.value::integer)))
                  AND (waiting_for IS NULL OR cancel IS NOT NULL)
                  AND is_next_on_its_thread(run_id, thread_id, start_at)
                  AND (crashes <> last_try OR cancel IS NOT NULL OR (SELECT has_room_for_suspect(worker, last_try)))
                ORDER BY start_at LIMIT room
            ) AS own
            WHERE NOT coalesce(passed_users -> load.tenant_id ? person, false)
            LIMIT room
        ) AS due
        ORDER BY load.running + due.in_line, load.luck
        LIMIT room
    LOOP
        SELECT status, stamp, revision_of(threads) AS revision INTO thread FROM threads WHERE thread_id = candidate.thread_id
        FOR NO KEY UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        CONTINUE WHEN NOT is_next_on_its_thread(candidate.run_id, candidate.thread_id, candidate.start_at);
        needed := stored_state_version(candidate.thread_id, candidate.graph_id, NULL);
        IF needed > greatest(candidate.state_version, (versions ->> candidate.graph_id)::integer) THEN
            -- A later deploy has migrated the thread.
            UPDATE runs SET state_version = needed, updated_at = now() WHERE run_id = candidate.run_id;
            CONTINUE;
        END IF;
        RETURN QUERY
        WITH taken AS (
            UPDATE runs SET status = 'running', worker_id = worker, attempt = attempt + 1, waiting_for = NULL,
                started_at = coalesce(started_at, now()), updated_at = now()
            WHERE run_id = candidate.run_id AND status = 'pending'
              AND (crashes <> last_try OR cancel IS NOT NULL OR has_room_for_suspect(worker, last_try))
            RETURNING *
        ), fenced AS (
            UPDATE threads SET fence = nextval('fences')
            WHERE thread_id = candidate.thread_id AND EXISTS (SELECT FROM taken) RETURNING fence
        )
        SELECT run_id, thread_id, graph_id, assistant_id, metadata, format, kwargs, private,
            attempt, crashes, breaks, broken, begun, authority, cancel,
            extract(epoch FROM now() - started_at - coalesce(waited, '0'))::float8,
            extract(epoch FROM now() - start_at)::float8,
            (SELECT coalesce(max(last_id), 0) FROM run_events WHERE run_id = taken.run_id),
            fenced.fence, thread.status, thread.stamp, thread.revision
        FROM taken, fenced;
    END LOOP;
END $$;

-- A run on its last try may be what kills workers. Such runs go one at a time on each worker, so that only the guilty
-- one is blamed. A long line of them moves in groups, whose crashes blame nobody.
CREATE FUNCTION has_room_for_suspect(worker uuid, last_try integer) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) FROM runs WHERE status = 'running' AND worker_id = worker AND crashes = last_try)
        <= (SELECT count(*) FROM runs WHERE status = 'pending' AND crashes = last_try) / 16;
END $$;

-- How many runs that began before this one are likely to spend what is left of a token budget, or 0 if they are not.
-- Each is expected to cost today's average, and at least 1,000 tokens. A child waits for none: its parent may be one.
CREATE FUNCTION runs_spending_budget(run uuid, budgets jsonb) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(max(ahead.runs), 0)
    FROM runs AS me JOIN threads USING (thread_id), jsonb_each_text(budgets) AS budget, LATERAL (
        SELECT count(*) AS runs FROM runs
        WHERE status = 'running' AND tenant_id = me.tenant_id AND (user_id = me.user_id OR budget.key ^@ 'tenant_')
          AND (started_at, run_id) < (me.started_at, me.run_id)
    ) AS ahead, LATERAL (
        SELECT coalesce(sum(input_tokens + output_tokens), 0) AS tokens, nullif(sum(usage.runs), 0) AS runs FROM usage
        WHERE tenant_id = me.tenant_id AND day = (now() AT TIME ZONE 'UTC')::date
          AND (user_id = me.user_id OR budget.key ^@ 'tenant_')
    ) AS spent
    WHERE me.run_id = run AND threads.parent_id IS NULL
      AND spent.tokens + ahead.runs * greatest(spent.tokens / spent.runs, 1000) >= budget.value::bigint;
END $$;

-- Puts a running run back in the queue. From here on, its worker's writes are refused.
CREATE FUNCTION requeue_run(run uuid, worker uuid, broke boolean, blamed boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    thread text := (SELECT thread_id FROM runs WHERE run_id = run);
BEGIN
    PERFORM FROM threads WHERE thread_id = thread FOR NO KEY UPDATE;
    UPDATE runs SET status = 'pending', worker_id = NULL, updated_at = now(), crashes = crashes + blamed::integer,
        breaks = breaks + broke::integer, broken = broken OR broke
    WHERE run_id = run AND status = 'running' AND worker_id = worker;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE threads SET fence = nextval('fences') WHERE thread_id = thread;
    RETURN true;
END $$;

-- Renews a worker's lease, and takes the runs of expired workers back. No row: this worker itself has expired.
CREATE FUNCTION heartbeat(worker uuid, last_try integer) RETURNS TABLE (requeued integer) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    me workers;
    orphan record;
BEGIN
    UPDATE workers SET seen_at = now(),
        steady_since = CASE WHEN seen_at < now() - lease / 2 THEN now() ELSE steady_since END
    WHERE worker_id = worker RETURNING * INTO me;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    requeued := 0;
    -- After an outage every lease looks expired. Judge others only when they too have had time to renew.
    IF me.steady_since < now() - me.lease * 0.55 THEN
        DELETE FROM workers WHERE worker_id IN (
            SELECT worker_id FROM workers WHERE seen_at < now() - lease FOR UPDATE SKIP LOCKED
        );
        FOR orphan IN
            SELECT run_id, worker_id, crashes < last_try
                OR count(*) FILTER (WHERE crashes = last_try) OVER (PARTITION BY worker_id) = 1 AS blamed
            FROM runs WHERE status = 'running' AND worker_id NOT IN (SELECT worker_id FROM workers)
            ORDER BY thread_id
        LOOP
            requeued := requeued + requeue_run(orphan.run_id, orphan.worker_id, true, orphan.blamed)::integer;
        END LOOP;
    END IF;
    RETURN NEXT;
END $$;
