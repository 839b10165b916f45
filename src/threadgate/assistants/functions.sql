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
