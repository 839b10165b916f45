-- Triggers, so that a delivery commits with its cause whichever statement that is.
CREATE OR REPLACE FUNCTION announce_finished_run() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO webhook_deliveries (tenant_id, user_id, thread_id, url, state_values, body)
    SELECT NEW.tenant_id, NEW.user_id, NEW.thread_id, NEW.webhook,
        -- A run that never began may have been refused, because its caller can no longer read the thread.
        CASE WHEN last_run_id = NEW.run_id THEN whole_json(thread_id, state_values) END, jsonb_build_object(
        'type', 'run.finished', 'tenant_id', NEW.tenant_id, 'user_id', NEW.user_id, 'thread_id', NEW.thread_id,
        'run_id', NEW.run_id, 'assistant_id', NEW.assistant_id, 'graph_id', NEW.graph_id, 'status', NEW.status,
        'error', NEW.error, 'metadata', NEW.metadata, 'multitask_strategy', NEW.strategy, 'created_at', NEW.created_at,
        'updated_at', NEW.updated_at, 'run_started_at', NEW.started_at, 'run_ended_at', NEW.updated_at
    ) || jsonb_strip_nulls(jsonb_build_object('private_keys', NEW.private_keys))  -- for the sender, which removes it
    FROM threads WHERE thread_id = NEW.thread_id;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION announce_approval() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO webhook_deliveries (tenant_id, user_id, thread_id, url, body)
    VALUES (NEW.tenant_id, NEW.requested_by, NEW.thread_id, NEW.webhook, jsonb_build_object(
        'type', 'approval.pending', 'tenant_id', NEW.tenant_id, 'user_id', NEW.requested_by, 'thread_id', NEW.thread_id,
        'run_id', NEW.requested_run_id, 'approval_id', NEW.approval_id, 'graph_id', NEW.graph_id, 'node', NEW.node,
        'kind', NEW.kind, 'created_at', NEW.created_at, 'expires_at', NEW.expires_at
    ));
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION erase_deliveries_of_deleted_thread() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM webhook_deliveries WHERE thread_id = OLD.thread_id;
    RETURN NULL;
END $$;
