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

CREATE TABLE webhook_deliveries (
    delivery_id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    tenant_id   text NOT NULL,
    user_id     text NOT NULL,
    -- No foreign key: a stateless run's delivery outlives its thread.
    thread_id   text NOT NULL,
    url         text NOT NULL,
    body        jsonb NOT NULL,
    -- The thread's values when the run ended.
    state_values bytea,
    attempts    integer NOT NULL DEFAULT 0,
    due_at      timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX due_deliveries ON webhook_deliveries (due_at);
CREATE INDEX deliveries_by_thread ON webhook_deliveries (thread_id);

-- Triggers, so that a delivery commits with its cause whichever statement that is.
CREATE FUNCTION announce_finished_run() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO webhook_deliveries (tenant_id, user_id, thread_id, url, state_values, body)
    SELECT NEW.tenant_id, NEW.user_id, NEW.thread_id, NEW.webhook,
        -- A run that never began may have been refused, because its caller can no longer read the thread.
        CASE WHEN last_run_id = NEW.run_id THEN state_values END, jsonb_build_object(
        'type', 'run.finished', 'tenant_id', NEW.tenant_id, 'user_id', NEW.user_id, 'thread_id', NEW.thread_id,
        'run_id', NEW.run_id, 'assistant_id', NEW.assistant_id, 'graph_id', NEW.graph_id, 'status', NEW.status,
        'error', NEW.error, 'metadata', NEW.metadata, 'multitask_strategy', NEW.strategy, 'created_at', NEW.created_at,
        'updated_at', NEW.updated_at, 'run_started_at', NEW.started_at, 'run_ended_at', NEW.updated_at
    ) FROM threads WHERE thread_id = NEW.thread_id;
    RETURN NULL;
END $$;
CREATE TRIGGER finished_runs_are_announced AFTER UPDATE OF status ON runs FOR EACH ROW
    WHEN (NEW.webhook IS NOT NULL AND OLD.status IN ('pending', 'running') AND NEW.status NOT IN ('pending', 'running'))
    EXECUTE FUNCTION announce_finished_run();

CREATE FUNCTION announce_approval() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO webhook_deliveries (tenant_id, user_id, thread_id, url, body)
    VALUES (NEW.tenant_id, NEW.requested_by, NEW.thread_id, NEW.webhook, jsonb_build_object(
        'type', 'approval.pending', 'tenant_id', NEW.tenant_id, 'user_id', NEW.requested_by, 'thread_id', NEW.thread_id,
        'run_id', NEW.requested_run_id, 'approval_id', NEW.approval_id, 'graph_id', NEW.graph_id, 'node', NEW.node,
        'kind', NEW.kind, 'created_at', NEW.created_at, 'expires_at', NEW.expires_at
    ));
    RETURN NULL;
END $$;
CREATE TRIGGER pending_approvals_are_announced AFTER INSERT ON approvals FOR EACH ROW
    WHEN (NEW.webhook IS NOT NULL AND NEW.open AND NEW.status = 'pending') EXECUTE FUNCTION announce_approval();

CREATE FUNCTION erase_deliveries_of_deleted_thread() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM webhook_deliveries WHERE thread_id = OLD.thread_id;
    RETURN NULL;
END $$;
CREATE TRIGGER deliveries_go_with_their_thread AFTER DELETE ON threads FOR EACH ROW
    WHEN (NOT OLD.temporary) EXECUTE FUNCTION erase_deliveries_of_deleted_thread();

-- Returns why nothing was copied, or NULL. The copy belongs to `person`, and inherits no decision.
CREATE FUNCTION copy_thread(original text, tenant text, owner text, person text, target text, own_pin jsonb)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    source threads;
    newest text;
BEGIN
    SELECT * INTO source FROM threads WHERE thread_id = original FOR NO KEY UPDATE;
    IF NOT FOUND OR (source.tenant_id, source.user_id) <> (tenant, owner) OR source.temporary THEN
        RETURN 'no_thread';
    ELSIF person <> owner AND NOT EXISTS (
        SELECT FROM grants WHERE thread_id IN (original, source.ancestors[1]) AND user_id = person
    ) THEN
        RETURN 'reviewer';
    ELSIF source.open_runs > 0 THEN
        RETURN 'busy';
    END IF;
    INSERT INTO threads
        (thread_id, tenant_id, user_id, status, graph_id, state_version, stamp, metadata, state_values, interrupts, error)
    VALUES (target, tenant, person, source.status, source.graph_id, source.state_version, source.stamp,
        source.metadata - CASE WHEN source.task_id IS NOT NULL THEN '{business_type, task_id}'
            WHEN source.parent_id IS NOT NULL THEN '{parent_thread_id, child_key}' ELSE '{}' END::text[],
        source.state_values, source.interrupts, source.error);
    INSERT INTO checkpoints (thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata)
    SELECT target, checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata
    FROM checkpoints WHERE thread_id = original;
    INSERT INTO checkpoint_blobs (thread_id, checkpoint_ns, channel, version, type, blob)
    SELECT target, checkpoint_ns, channel, version, type, blob FROM checkpoint_blobs WHERE thread_id = original;
    INSERT INTO checkpoint_writes (thread_id, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob)
    SELECT target, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob
    FROM checkpoint_writes WHERE thread_id = original;

    INSERT INTO effects SELECT target, effect_id, tries, in_doubt, type, result, true FROM effects
    WHERE thread_id = original AND NOT starts_with(effect_id, 'child:');

    -- Open gates are asked anew. Closed ones are kept out of sight, because they mark work that may not be replayed.
    INSERT INTO approvals (
        thread_id, tenant_id, owner_id, graph_id, assistant_id, kind, node, checkpoint_id, interrupt_id, value,
        response_schema, carries, status, open, inherited, requested_by, expires_at, webhook, pinned
    )
    SELECT target, tenant, person, graph_id, assistant_id, kind, node, checkpoint_id, interrupt_id, value,
        response_schema, carries, status, open, NOT open, person, expires_at, webhook,
        -- Someone else's config may hold their secrets, and names their memory.
        CASE WHEN requested_by = person THEN pinned ELSE convert_to((
            replace(convert_from(pinned, 'UTF8'), '\u0000', '\ufffd')::jsonb || own_pin
        )::text, 'UTF8') END
    FROM approvals WHERE thread_id = original ORDER BY created_at;

    -- A state edit is good for one continuation, which stays with the original.
    SELECT max(checkpoint_id) INTO newest FROM checkpoints WHERE thread_id = original AND checkpoint_ns = '';
    IF source.status <> 'idle' AND EXISTS (
        SELECT FROM checkpoints WHERE thread_id = original AND checkpoint_id >= newest AND metadata ->> 'source' = 'update'
    ) THEN
        INSERT INTO approvals (
            thread_id, tenant_id, owner_id, graph_id, assistant_id, kind, node, checkpoint_id, interrupt_id, value,
            status, open, inherited, requested_by
        ) VALUES (
            target, tenant, person, source.graph_id, gen_random_uuid(), 'retry', '', newest, '', 'null',
            'superseded', false, true, person
        );
    END IF;
    RETURN NULL;
END $$;
