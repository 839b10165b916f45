CREATE TABLE assistants (
    assistant_id uuid PRIMARY KEY,
    tenant_id    text NOT NULL,
    user_id      text NOT NULL,
    shared       boolean NOT NULL DEFAULT false,
    version      integer NOT NULL DEFAULT 1,
    last_version integer NOT NULL DEFAULT 1,
    created_at   timestamptz NOT NULL DEFAULT now(),
    updated_at   timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX assistants_by_owner ON assistants (tenant_id, user_id);
CREATE INDEX shared_assistants ON assistants (tenant_id) WHERE shared;

CREATE TABLE assistant_versions (
    assistant_id uuid NOT NULL REFERENCES assistants ON DELETE CASCADE,
    version      integer NOT NULL,
    graph_id     text NOT NULL,
    name         text NOT NULL,
    description  text,
    config       jsonb NOT NULL,
    context      jsonb NOT NULL,
    metadata     jsonb NOT NULL,
    saved_at     timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (assistant_id, version)
);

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
