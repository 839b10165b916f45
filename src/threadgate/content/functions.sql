-- Large values are stored as pieces: see writing.py. Where a value would be, there is then a reference to its root.

CREATE FUNCTION is_reference(stored bytea) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN octet_length(stored) <= 64 THEN substring(stored FOR 1) = '\x01' ELSE false END
$$;

CREATE FUNCTION root_of(reference bytea) RETURNS uuid LANGUAGE sql IMMUTABLE AS $$
    SELECT encode(substring(reference FROM 2 FOR 32), 'escape')::uuid
$$;

CREATE FUNCTION size_of(reference bytea) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT encode(substring(reference FROM 34), 'escape')::bigint
$$;

CREATE FUNCTION store_pieces(thread text, items jsonb, payload bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pieces
    SELECT thread, (r ->> 'digest')::uuid, slice(payload, r -> 'data'), (r ->> 'parts')::uuid[]
    FROM jsonb_array_elements(items) AS r ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION joined(thread text, digests uuid[]) RETURNS bytea LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT string_agg(bytes, '') FROM (
            SELECT (
                SELECT CASE WHEN parts IS NULL THEN data ELSE data || joined(thread, parts) END FROM pieces
                WHERE thread_id = thread COLLATE "C" AND digest = part
            ) AS bytes FROM unnest(digests) WITH ORDINALITY AS each (part, position) ORDER BY position
        ) AS in_order
    );
END $$;

-- The value that a reference stands for.
CREATE FUNCTION whole(thread text, reference bytea) RETURNS bytea LANGUAGE plpgsql STABLE STRICT
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    value bytea := joined(thread, ARRAY[root_of(reference)]);
BEGIN
    IF octet_length(value) IS DISTINCT FROM size_of(reference) THEN
        RAISE data_corrupted USING MESSAGE = 'A piece of a stored value is missing.';
    END IF;
    RETURN value;
END $$;

-- The pieces of these roots' trees, a level at a time. Digests come as bytes, with those of `parts` end to end.
CREATE FUNCTION pieces_below(thread text, roots uuid[]) RETURNS TABLE (name bytea, bytes bytea, part_names bytea)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    WHILE roots <> '{}' LOOP
        RETURN QUERY SELECT uuid_send(digest), data, decode(translate(parts::text, '{,-}', ''), 'hex')
        FROM pieces WHERE thread_id = thread COLLATE "C" AND digest = ANY (roots);
        roots := ARRAY(SELECT unnest(parts) FROM pieces WHERE thread_id = thread COLLATE "C" AND digest = ANY (roots));
    END LOOP;
END $$;

-- For a column that holds JSON or a reference to it.
CREATE FUNCTION whole_json(thread text, stored bytea) RETURNS bytea LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN is_reference(stored) THEN whole(thread, stored) ELSE stored END
$$;

CREATE FUNCTION json_bytes(stored bytea) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN is_reference(stored) THEN size_of(stored) ELSE coalesce(octet_length(stored), 0) END
$$;

-- For the `type` and `blob` of LangGraph's tables.
CREATE FUNCTION whole_type(kind text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN starts_with(kind, 'ref:') THEN substr(kind, 5) ELSE kind END
$$;

CREATE FUNCTION whole_blob(thread text, kind text, stored bytea) RETURNS bytea LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN starts_with(kind, 'ref:') THEN whole(thread, stored) ELSE stored END
$$;

CREATE FUNCTION blob_bytes(kind text, stored bytea) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN starts_with(kind, 'ref:') THEN size_of(stored) ELSE octet_length(stored) END
$$;

-- Deletes the pieces that nothing refers to. The caller has locked the thread's row, and ends its fence: a writer
-- remembers which pieces exist.
CREATE FUNCTION delete_unused_pieces(thread text) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pieces WHERE thread_id = thread COLLATE "C") THEN
        RETURN;
    END IF;
    WITH RECURSIVE used (digest) AS (
        SELECT root_of(reference) FROM (
            SELECT blob FROM checkpoint_blobs WHERE thread_id = thread AND starts_with(type, 'ref:')
            UNION ALL SELECT blob FROM checkpoint_writes WHERE thread_id = thread AND starts_with(type, 'ref:')
            UNION ALL SELECT state_values FROM threads WHERE thread_id = thread AND is_reference(state_values)
            UNION ALL SELECT reference FROM run_events JOIN runs USING (run_id)
                WHERE thread_id = thread AND reference IS NOT NULL
        ) AS roots (reference)
        UNION
        SELECT unnest((SELECT parts FROM pieces WHERE thread_id = thread COLLATE "C" AND digest = used.digest)) FROM used
    )
    DELETE FROM pieces WHERE thread_id = thread COLLATE "C" AND digest = ANY (ARRAY(
        SELECT digest FROM pieces WHERE thread_id = thread COLLATE "C" EXCEPT SELECT digest FROM used
    ));
END $$;

-- The same, for whoever has deleted events without holding the thread. If it is in use, `collect_at` leaves the work to
-- a chore. While it has other events, that may wait `patience` seconds, so that each expiry need not walk every piece.
CREATE FUNCTION release_pieces(thread text, patience float8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF patience > 0 AND NOT EXISTS (SELECT FROM runs WHERE thread_id = thread AND events_kept) THEN
        patience := 0;
    END IF;
    UPDATE threads SET collect_at = least(collect_at, now() + make_interval(secs => patience)) WHERE thread_id = thread;
    UPDATE threads SET collect_at = NULL, fence = nextval('fences')
    WHERE thread_id = thread AND open_runs = 0 AND greatest(collect_at, fence_held_until) <= now();
    IF FOUND THEN
        PERFORM delete_unused_pieces(thread);
    END IF;
END $$;
