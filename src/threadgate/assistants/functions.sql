-- A function, so that it sees the version that a simultaneous change has just added.
CREATE FUNCTION add_assistant_version(assistant uuid, previous integer, new_version integer, patch jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO assistant_versions
    SELECT assistant_id, new_version, coalesce(patch ->> 'graph_id', graph_id), coalesce(patch ->> 'name', name),
        coalesce(patch ->> 'description', description), coalesce(patch -> 'config', config),
        coalesce(patch -> 'context', context), metadata || coalesce(patch -> 'metadata', '{}')
    FROM assistant_versions WHERE assistant_id = assistant AND version = previous;
END $$;

CREATE FUNCTION stored_request(request bytea) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN replace(convert_from(request, 'UTF8'), '\u0000', '\ufffd')::jsonb;
END $$;

CREATE FUNCTION has_values(assistant uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM assistant_versions WHERE assistant_id = assistant AND (config <> '{}' OR context <> '{}')
    );
END $$;

-- Replaces the values in a thread's pause, if it has no loan, by a loan that no version fills.
CREATE FUNCTION drop_copied_values(thread text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stored jsonb := (SELECT stored_request(request) FROM pauses WHERE thread_id = thread);
BEGIN
    IF stored ->> 'loan' IS NULL AND (stored -> 'values' <> '{}' OR stored -> 'config' <> '{}') THEN
        UPDATE pauses SET request = convert_to((stored || jsonb_build_object(
            'values', '{}'::jsonb, 'config', '{}'::jsonb,
            'loan', jsonb_build_object('assistant_id', assistant_id, 'created_at', now(), 'version', 0)
        ))::text, 'UTF8') WHERE thread_id = thread;
    END IF;
END $$;

-- Release 0.1 copied a shared assistant's values into colleagues' runs and pauses, where a Loan now names them. This
-- cancels those runs, and gives those pauses a loan that no version fills. It comes before the assistant is withdrawn.
CREATE FUNCTION withdraw_copied_values(assistant uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lender assistants := (SELECT assistants FROM assistants WHERE assistant_id = assistant);
    thread text;
BEGIN
    IF NOT has_values(assistant) THEN
        RETURN;
    END IF;
    FOR thread IN
        SELECT thread_id FROM pauses
        WHERE tenant_id = lender.tenant_id AND assistant_id = assistant AND user_id <> lender.user_id
        UNION SELECT thread_id FROM runs WHERE tenant_id = lender.tenant_id AND assistant_id = assistant AND format = 1
            AND (status = 'pending' OR status = 'running')
        ORDER BY 1
    LOOP
        PERFORM FROM threads WHERE thread_id = thread FOR NO KEY UPDATE;
        PERFORM cancel_runs(thread, ARRAY(
            SELECT run_id FROM runs WHERE thread_id = thread AND assistant_id = assistant AND format = 1
                AND coalesce(on_behalf_of, user_id) <> lender.user_id
        ), 'interrupt');
        PERFORM drop_copied_values(thread) FROM pauses
        WHERE thread_id = thread AND assistant_id = assistant AND user_id <> lender.user_id;
    END LOOP;
END $$;

-- The same for restored threads, whose assistants may have been withdrawn while they lay in the archive.
CREATE FUNCTION withdraw_restored_values(restored text[], default_assistants uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- A withdrawal that is under way cannot see these pauses yet, so wait for it.
    PERFORM FROM assistants WHERE assistant_id IN (SELECT assistant_id FROM pauses WHERE thread_id = ANY (restored))
    FOR SHARE;
    PERFORM drop_copied_values(pauses.thread_id)
    FROM pauses JOIN threads USING (thread_id)
    -- A newer assistant has only taken the id of a deleted one.
    LEFT JOIN assistants AS lender ON lender.assistant_id = pauses.assistant_id AND lender.created_at <= threads.updated_at
    WHERE pauses.thread_id = ANY (restored) AND pauses.assistant_id <> ALL (default_assistants) AND CASE
        WHEN lender.assistant_id IS NOT NULL
            THEN NOT lender.shared AND lender.user_id <> pauses.user_id AND has_values(lender.assistant_id)
        -- It is gone. Only the audit can show that it was the requester's own, and never shared.
        ELSE NOT stored_request(request) ? 'loan' AND NOT coalesce((
            SELECT bool_and(action = 'assistant_deleted' AND audit.user_id IS NOT DISTINCT FROM pauses.user_id) FROM audit
            WHERE audit.tenant_id = pauses.tenant_id AND action IN ('assistant_shared', 'assistant_deleted')
              AND detail ->> 'assistant_id' = pauses.assistant_id::text
        ), false)
    END;
END $$;
