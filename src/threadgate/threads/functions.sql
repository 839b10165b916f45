CREATE FUNCTION labelled_threads(tenant text, person text, wanted jsonb, most integer) RETURNS text[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN ARRAY(
        SELECT thread_id FROM threads
        WHERE labels_of(tenant_id, user_id, metadata) @> labels_of(tenant, person, wanted)
          AND metadata - '{graph_id,assistant_id}'::text[] <> '{}'
        LIMIT most
    );
END $$;

-- A thread and all its descendants.
CREATE FUNCTION family_of(root text) RETURNS text[] LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    family text[] := '{}';
    generation text[] := ARRAY[root];
BEGIN
    WHILE cardinality(generation) > 0 LOOP
        family := family || generation;
        generation := ARRAY(SELECT thread_id FROM threads WHERE parent_id = ANY (generation));
    END LOOP;
    RETURN family;
END $$;

-- Returns why nothing was copied, or NULL. The copy belongs to `person`, and asks its pending approvals anew.
-- db/thread_tables.py says what it takes from each table. The INSERTs must stay in this function: only statements that
-- begin after the lock is taken see all that the last run committed.
CREATE FUNCTION copy_thread(original text, tenant text, owner text, person text, target text, blank_request bytea)
RETURNS text LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    source threads;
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
        (thread_id, tenant_id, user_id, status, graph_id, stamp, metadata, state_values, interrupts, error)
    VALUES (target, tenant, person, source.status, source.graph_id, source.stamp,
        source.metadata - CASE WHEN source.task_id IS NOT NULL THEN '{business_type, task_id}'
            WHEN source.parent_id IS NOT NULL THEN '{parent_thread_id, child_key}' ELSE '{}' END::text[],
        source.state_values, source.interrupts, source.error);
    {{copy_statements}}
    PERFORM delete_unused_pieces(target);  -- those of the original's events
    RETURN NULL;
END $$;
