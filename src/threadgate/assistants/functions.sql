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

-- Release 0.1 copied a shared assistant's values into colleagues' runs and pauses, where a Loan now names them. This
-- cancels those runs, and gives those pauses a loan that no version fills. It comes before the assistant is withdrawn.
CREATE FUNCTION withdraw_copied_values(assistant uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lender assistants := (SELECT assistants FROM assistants WHERE assistant_id = assistant);
    thread text;
    stored jsonb;
BEGIN
    IF NOT EXISTS (
        SELECT FROM assistant_versions WHERE assistant_id = assistant AND (config <> '{}' OR context <> '{}')
    ) THEN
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
        SELECT replace(convert_from(request, 'UTF8'), '\u0000', '\ufffd')::jsonb INTO stored FROM pauses
        WHERE thread_id = thread AND assistant_id = assistant AND user_id <> lender.user_id;
        IF stored ->> 'loan' IS NULL AND (stored -> 'values' <> '{}' OR stored -> 'config' <> '{}') THEN
            UPDATE pauses SET request = convert_to((stored || jsonb_build_object(
                'values', '{}'::jsonb, 'config', '{}'::jsonb,
                'loan', jsonb_build_object('assistant_id', assistant, 'created_at', lender.created_at, 'version', 0)
            ))::text, 'UTF8') WHERE thread_id = thread;
        END IF;
    END LOOP;
END $$;
