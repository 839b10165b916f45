-- Gives checkpoints that were here before the gateway an owner. `item` is an Adoption (adopter.py). False if the thread
-- has an owner, or has moved on.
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
        metadata = metadata - '{approved,approved_by,state_version}'::text[]
            || jsonb_build_object('graph_id', item -> 'state' -> 'graph_id', '__adopted__', true)
    WHERE thread_id = stored_id;
    -- Nothing says which of the old work was approved, so on a thread that has met a gate all of it counts as such.
    IF item ? 'gated' OR EXISTS (
        SELECT FROM checkpoint_writes WHERE thread_id = stored_id AND channel = '__resume__'
    ) THEN
        UPDATE checkpoints SET metadata = metadata || '{"approved": "work"}'
        WHERE thread_id = new_id AND checkpoint_ns = '' AND checkpoint_id < newest AND metadata ->> 'source' <> 'input';
    END IF;
    UPDATE checkpoints SET metadata = metadata || '{"approved": "work"}'
    WHERE (thread_id, checkpoint_ns, checkpoint_id) = (new_id, '', newest) AND item ? 'inside_approved_work';
    IF new_id <> stored_id THEN
        UPDATE checkpoint_blobs SET thread_id = new_id WHERE thread_id = stored_id;
        UPDATE checkpoint_writes SET thread_id = new_id WHERE thread_id = stored_id;
    END IF;
    PERFORM settle_thread(thread, NULL, item -> 'state', payload);
    UPDATE threads SET created_at = first_at, updated_at = last_at, state_updated_at = last_at, arrived_at = now()
    WHERE thread_id = new_id;
    PERFORM record_audit(item -> 'audit');
    RETURN true;
END $$;
