-- Checkpoints that were here before the gateway have no owner. Creating a thread must not claim them.
CREATE FUNCTION has_checkpoints(thread text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM checkpoints WHERE thread_id = thread)
$$;

CREATE FUNCTION erase_checkpoints(thread text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM checkpoints WHERE thread_id = thread;
    DELETE FROM checkpoint_blobs WHERE thread_id = thread;
    DELETE FROM checkpoint_writes WHERE thread_id = thread;
END $$;

-- A trigger's statements see rows that a worker committed while the DELETE waited for the thread's lock.
CREATE OR REPLACE FUNCTION erase_checkpoints_of_deleted_thread() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM erase_checkpoints(OLD.thread_id);
    RETURN NULL;
END $$;

-- A value as the stock saver reads it. `as_stored` leaves a reference as it is.
CREATE FUNCTION type_and_data(thread text, kind text, stored bytea, as_stored boolean) RETURNS bytea[]
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN as_stored THEN ARRAY[convert_to(kind, 'UTF8'), stored]
        ELSE ARRAY[convert_to(whole_type(kind), 'UTF8'), whole_blob(thread, kind, stored)] END
$$;

-- The planner takes any jsonb for 100 rows. As plain queries, these two reads look costly enough to be compiled, which
-- takes far longer than running them.
CREATE FUNCTION values_at_versions(thread text, ns text, versions jsonb, as_stored boolean) RETURNS bytea[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT array_agg(convert_to(v.key, 'UTF8') || type_and_data(thread, b.type, b.blob, as_stored))
        FROM jsonb_each_text(versions) AS v, LATERAL (
            SELECT type, blob FROM checkpoint_blobs
            WHERE (thread_id, checkpoint_ns, channel, version) = (thread, ns, v.key, v.value) LIMIT 1
        ) AS b
    );
END $$;

-- The top three levels of the trees of a checkpoint's values and of the thread's own. It reads none of their data.
CREATE FUNCTION upper_pieces(thread text, ns text, versions jsonb) RETURNS uuid[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    level uuid[] := ARRAY(
        SELECT root_of(b.blob) FROM jsonb_each_text(versions) AS v, LATERAL (
            SELECT type, blob FROM checkpoint_blobs
            WHERE (thread_id, checkpoint_ns, channel, version) = (thread, ns, v.key, v.value) LIMIT 1
        ) AS b WHERE starts_with(b.type, 'ref:')
        UNION ALL SELECT root_of(state_values) FROM threads WHERE thread_id = thread AND is_reference(state_values)
    );
    digests uuid[] := level;
BEGIN
    FOR depth IN 1..2 LOOP
        level := ARRAY(SELECT unnest(parts) FROM pieces WHERE thread_id = thread COLLATE "C" AND digest = ANY (level));
        digests := digests || level;
    END LOOP;
    RETURN digests;
END $$;

-- The size of a checkpoint's values and writes. It reads none of them.
CREATE FUNCTION checkpoint_bytes(thread text, ns text, id text, versions jsonb) RETURNS bigint
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(sum(size), 0) FROM (
            SELECT (
                SELECT blob_bytes(type, blob) FROM checkpoint_blobs
                WHERE (thread_id, checkpoint_ns, channel, version) = (thread, ns, v.key, v.value)
            ) AS size FROM jsonb_each_text(versions) AS v
            UNION ALL
            SELECT blob_bytes(type, blob) FROM checkpoint_writes
            WHERE (thread_id, checkpoint_ns, checkpoint_id) = (thread, ns, id)
        ) AS parts
    );
END $$;

-- The blobs [namespace, channel, version], and all that they are deltas against. One snapshot holds whole chains.
CREATE FUNCTION blobs_with_bases(thread text, keys jsonb)
RETURNS TABLE (ns text, name text, number text, kind text, data bytea)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE chain (key) AS (
        SELECT jsonb_array_elements(keys)
        UNION
        SELECT (
            SELECT substr(type, length('delta:') + 1)::jsonb - 0 FROM checkpoint_blobs
            WHERE (thread_id, checkpoint_ns, channel, version) = (thread, key ->> 0, key ->> 1, key ->> 2)
              AND starts_with(type, 'delta:')
        ) FROM chain WHERE key IS NOT NULL
    )
    SELECT stored.* FROM chain, LATERAL (
        SELECT checkpoint_ns, channel, version, whole_type(type), whole_blob(thread, type, blob) FROM checkpoint_blobs
        WHERE (thread_id, checkpoint_ns, channel, version) = (thread, key ->> 0, key ->> 1, key ->> 2) LIMIT 1
    ) AS stored;
END $$;

-- Blobs [namespace, channel, version] and writes [namespace, checkpoint, task, index], in the order of their keys.
CREATE FUNCTION values_at_keys(thread text, keys jsonb) RETURNS TABLE (kind text, data bytea)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT whole_type(type), whole_blob(thread, type, blob)
    FROM jsonb_array_elements(keys) WITH ORDINALITY AS wanted (key, position), LATERAL (
        SELECT type, blob FROM checkpoint_blobs WHERE jsonb_array_length(key) = 3
            AND (thread_id, checkpoint_ns, channel, version) = (thread, key ->> 0, key ->> 1, key ->> 2)
        UNION ALL
        SELECT type, blob FROM checkpoint_writes WHERE (thread_id, checkpoint_ns, checkpoint_id, task_id, idx)
            = (thread, key ->> 0, key ->> 1, key ->> 2, (key ->> 3)::integer)
        LIMIT 1
    ) AS stored ORDER BY position;
END $$;

-- Changes how values are stored, never what they are. `step` is a _Step of rewriting.py. False if it lacks the fence.
CREATE FUNCTION rewrite_values(step jsonb, payload bytea) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    thread text := step ->> 'thread_id';
    value jsonb;
    key jsonb;
BEGIN
    PERFORM FROM threads WHERE thread_id = thread AND fence = (step ->> 'fence')::bigint FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM store_pieces(thread, step -> 'pieces', payload);
    FOR value, key IN SELECT one, one -> 'key' FROM jsonb_array_elements(step -> 'values') AS one LOOP
        IF jsonb_array_length(key) = 3 THEN
            UPDATE checkpoint_blobs SET type = value ->> 'type', blob = slice(payload, value -> 'blob')
            WHERE (thread_id, checkpoint_ns, channel, version) = (thread, key ->> 0, key ->> 1, key ->> 2);
        ELSE
            UPDATE checkpoint_writes SET type = value ->> 'type', blob = slice(payload, value -> 'blob')
            WHERE (thread_id, checkpoint_ns, checkpoint_id, task_id, idx)
                = (thread, key ->> 0, key ->> 1, key ->> 2, (key ->> 3)::integer);
        END IF;
    END LOOP;
    RETURN true;
END $$;

-- Deletes all but the checkpoints {namespace: [id]} and the blobs {namespace: {channel: [version]}}.
-- Of those checkpoints, all but the `heads` are marked as pruned, which hides them from reader.py.
-- False if a writer has come since `held_fence`.
CREATE FUNCTION prune_checkpoints(thread text, held_fence bigint, kept jsonb, kept_blobs jsonb, heads jsonb)
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE threads SET fence = nextval('fences'), fence_held_until = NULL
    WHERE thread_id = thread AND fence = held_fence AND open_runs = 0;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM checkpoints WHERE thread_id = thread AND (kept -> checkpoint_ns ? checkpoint_id) IS NOT TRUE;
    DELETE FROM checkpoint_writes WHERE thread_id = thread AND (kept -> checkpoint_ns ? checkpoint_id) IS NOT TRUE;
    DELETE FROM checkpoint_blobs
    WHERE thread_id = thread AND (kept_blobs -> checkpoint_ns -> channel ? version) IS NOT TRUE;
    UPDATE checkpoints SET parent_checkpoint_id = NULL
    WHERE thread_id = thread AND NOT kept -> checkpoint_ns ? parent_checkpoint_id;
    UPDATE checkpoints SET checkpoint = checkpoint || '{"pruned": true}'
    WHERE thread_id = thread AND (heads -> checkpoint_ns ? checkpoint_id) IS NOT TRUE;
    UPDATE checkpoints SET checkpoint = checkpoint || '{"parent_pruned": true}'
    WHERE thread_id = thread AND heads -> checkpoint_ns ? checkpoint_id
      AND NOT heads -> checkpoint_ns ? parent_checkpoint_id;
    PERFORM delete_unused_pieces(thread);
    RETURN true;
END $$;
