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

-- The planner takes any jsonb for 100 rows. As plain queries, these two reads look costly enough to be compiled, which
-- takes far longer than running them.
CREATE FUNCTION values_at_versions(thread text, ns text, versions jsonb) RETURNS bytea[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT array_agg(ARRAY[convert_to(v.key, 'UTF8'), convert_to(b.type, 'UTF8'), b.blob])
        FROM jsonb_each_text(versions) AS v, LATERAL (
            SELECT type, blob FROM checkpoint_blobs
            WHERE (thread_id, checkpoint_ns, channel, version) = (thread, ns, v.key, v.value) LIMIT 1
        ) AS b
    );
END $$;

-- The stored size of a checkpoint's values and writes. It reads none of them.
CREATE FUNCTION checkpoint_bytes(thread text, ns text, id text, versions jsonb) RETURNS bigint
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(sum(size), 0) FROM (
            SELECT (
                SELECT octet_length(blob) FROM checkpoint_blobs
                WHERE (thread_id, checkpoint_ns, channel, version) = (thread, ns, v.key, v.value)
            ) AS size FROM jsonb_each_text(versions) AS v
            UNION ALL
            SELECT octet_length(blob) FROM checkpoint_writes WHERE (thread_id, checkpoint_ns, checkpoint_id) = (thread, ns, id)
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
        SELECT checkpoint_ns, channel, version, type, blob FROM checkpoint_blobs
        WHERE (thread_id, checkpoint_ns, channel, version) = (thread, key ->> 0, key ->> 1, key ->> 2) LIMIT 1
    ) AS stored;
END $$;

-- Changes how values are stored, never what they are. Returns the new generation, or NULL if `seen` is out of date.
-- It leaves the thread's row alone, so that no run waits for it.
CREATE FUNCTION rewrite_values(thread text, seen bigint, keys jsonb, types text[], blobs bytea[]) RETURNS bigint
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    next_generation bigint;
    item record;
BEGIN
    UPDATE compactions SET generation = nextval('fences') WHERE thread_id = thread AND generation = seen
    RETURNING generation INTO next_generation;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    FOR item IN
        SELECT * FROM ROWS FROM (jsonb_array_elements(keys), unnest(types), unnest(blobs)) AS r (key, type, blob)
    LOOP
        IF jsonb_array_length(item.key) = 3 THEN
            UPDATE checkpoint_blobs SET type = item.type, blob = item.blob
            WHERE (thread_id, checkpoint_ns, channel, version) = (thread, item.key ->> 0, item.key ->> 1, item.key ->> 2);
        ELSE
            UPDATE checkpoint_writes SET type = item.type, blob = item.blob
            WHERE (thread_id, checkpoint_ns, checkpoint_id, task_id, idx)
                = (thread, item.key ->> 0, item.key ->> 1, item.key ->> 2, (item.key ->> 3)::integer);
        END IF;
    END LOOP;
    RETURN next_generation;
END $$;

-- Deletes all but the checkpoints {namespace: [id]} and the blobs {namespace: {channel: [version]}}.
-- Of those checkpoints, all but the `heads` are marked as pruned, which hides them from reader.py.
-- False if a writer has come since `held_fence`, NULL if a compaction has since `seen`.
CREATE FUNCTION prune_checkpoints(thread text, held_fence bigint, seen bigint, kept jsonb, kept_blobs jsonb, heads jsonb)
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM FROM threads WHERE thread_id = thread AND fence = held_fence AND open_runs = 0 FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE compactions SET generation = nextval('fences'), done_as_of = NULL
    WHERE thread_id = thread AND generation = seen;
    IF NOT FOUND THEN
        RETURN NULL;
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
    RETURN true;
END $$;
