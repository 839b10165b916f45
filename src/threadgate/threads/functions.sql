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
CREATE FUNCTION copy_thread(original text, tenant text, owner text, person text, target text, blank_request bytea)
RETURNS text LANGUAGE plpgsql AS $$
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

    -- Open approvals are asked anew. Closed ones are kept out of sight, to say which interrupts have been answered.
    INSERT INTO approvals (
        thread_id, tenant_id, owner_id, graph_id, assistant_id, kind, node, checkpoint_id, interrupt_id, value,
        response_schema, source, approvals_required, status, open, inherited, requested_by, expires_at, webhook
    )
    SELECT target, tenant, person, graph_id, assistant_id, kind, node, checkpoint_id, interrupt_id, value,
        response_schema, approvals.source, approvals_required, status, open, NOT open, person, expires_at, webhook
    FROM approvals WHERE thread_id = original ORDER BY created_at;

    -- The requester's copies compete with the original for its ticket. Anyone else's gets neither that nor the
    -- requester's config. A state edit is good for one continuation, which stays with the original.
    INSERT INTO pauses (thread_id, tenant_id, user_id, graph_id, assistant_id, checkpoint_id, sealed, request, ticket_id)
    SELECT target, tenant, person, graph_id, assistant_id, checkpoint_id, sealed,
        CASE WHEN user_id = person THEN request ELSE blank_request END, CASE WHEN user_id = person THEN ticket_id END
    FROM pauses WHERE thread_id = original AND edit IS NULL;
    RETURN NULL;
END $$;
