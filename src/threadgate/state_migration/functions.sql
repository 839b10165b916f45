-- The state_version of a graph's fields in a thread, as of a checkpoint or else the newest. NULL if it has not run there.
CREATE FUNCTION stored_state_version(thread text, graph text, as_of text) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        -- Adopted metadata may hold anything, and a cast that failed would stop the queue.
        SELECT CASE WHEN version ~ '^[0-9]{1,10}$' THEN least(version::bigint, 2147483647) END
        FROM checkpoints, coalesce(metadata -> 'migrated' ->> graph, metadata ->> 'state_version', '1') AS version
        WHERE thread_id = thread AND checkpoint_ns = '' AND (as_of IS NULL OR checkpoint_id <= as_of)
          AND (metadata ->> 'graph_id' = graph OR metadata -> 'migrated' ? graph)
        ORDER BY checkpoint_id DESC LIMIT 1
    );
END $$;

-- Whether a replica that executes runs has the graph at this state_version, or a later one.
CREATE FUNCTION is_version_served(graph text, wanted integer) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM workers WHERE (state_versions ->> graph)::integer >= wanted);
END $$;

-- Keeps a parent's run from the replicas that lack its child's state_version. False if no replica has that.
CREATE FUNCTION leave_to_later_deploy(thread text, held_fence bigint, run uuid, graph text, wanted integer)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM require_fence(thread, held_fence);
    UPDATE runs SET child_versions = coalesce(child_versions, '{}') || jsonb_build_object(graph, wanted)
    WHERE run_id = run;
    RETURN is_version_served(graph, wanted);
END $$;
