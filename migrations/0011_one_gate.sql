-- The request that a stopped thread goes on with. It holds the requester's config, and lasts until the thread settles
-- elsewhere.
CREATE TABLE pauses (
    thread_id     text PRIMARY KEY REFERENCES threads ON DELETE CASCADE,
    tenant_id     text NOT NULL,
    user_id       text NOT NULL,
    graph_id      text NOT NULL,
    assistant_id  uuid NOT NULL,
    checkpoint_id text NOT NULL,
    request       bytea NOT NULL,
    sealed        boolean NOT NULL,
    ticket_id     uuid,
    edit          jsonb
);
CREATE INDEX pauses_by_requester ON pauses (tenant_id, user_id);

CREATE TABLE tickets (
    ticket_id uuid PRIMARY KEY,
    thread_id text NOT NULL REFERENCES threads ON DELETE CASCADE
);
CREATE INDEX tickets_by_thread ON tickets (thread_id);

INSERT INTO pauses (thread_id, tenant_id, user_id, graph_id, assistant_id, checkpoint_id, request, sealed)
SELECT DISTINCT ON (thread_id) thread_id, tenant_id, requested_by, graph_id, assistant_id, checkpoint_id, pinned, true
FROM approvals WHERE open AND pinned IS NOT NULL ORDER BY thread_id, kind = 'question', created_at;

ALTER TABLE approvals
    DROP COLUMN pinned,
    DROP COLUMN carries,
    ALTER COLUMN thread_id DROP NOT NULL,
    ADD COLUMN deleted_thread_id  text,
    ADD COLUMN source             jsonb,
    ADD COLUMN approvals_required integer NOT NULL DEFAULT 1,
    ADD COLUMN approved_by        text[] NOT NULL DEFAULT '{}',
    ADD COLUMN kept               boolean NOT NULL DEFAULT false,
    ADD CONSTRAINT only_decisions_outlive_their_thread
        CHECK (thread_id IS NOT NULL OR kept AND NOT open AND deleted_thread_id IS NOT NULL);
CREATE INDEX approvals_of_deleted_threads ON approvals (deleted_thread_id) WHERE deleted_thread_id IS NOT NULL;
CREATE INDEX approvals_by_several ON approvals (tenant_id, created_at)
    WHERE cardinality(approved_by) > CASE WHEN status = 'approved' THEN 1 ELSE 0 END;

-- Its body is installed with the other functions.
CREATE FUNCTION keep_decisions_of_deleted_thread() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN OLD; END';
CREATE TRIGGER decisions_outlive_their_thread BEFORE DELETE ON threads
    FOR EACH ROW WHEN (NOT OLD.temporary) EXECUTE FUNCTION keep_decisions_of_deleted_thread();

ALTER TABLE runs
    ADD COLUMN format       smallint NOT NULL DEFAULT 1,
    ADD COLUMN on_behalf_of text,
    ADD COLUMN authority    jsonb;
UPDATE runs SET authority = jsonb_build_object('approved', approved)
WHERE approved IS NOT NULL AND status IN ('pending', 'running');
UPDATE runs SET on_behalf_of = requested_by FROM approvals
WHERE approvals.run_id = runs.run_id AND runs.status IN ('pending', 'running');
ALTER TABLE runs DROP COLUMN approved;

-- Brings threads that 0.1 wrote up to date. Restoring one of its archives calls this too. NULL is every thread.
CREATE FUNCTION upgrade_threads_of_0_1(wanted text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE approvals SET decided_by = NULL, decided_at = NULL, run_id = NULL
    WHERE (wanted IS NULL OR thread_id = ANY (wanted)) AND status = 'superseded' AND decided_by IS NOT NULL;
    UPDATE approvals SET approved_by = CASE WHEN status = 'approved' THEN ARRAY[decided_by] ELSE '{}' END,
        -- Policy is not in the database. Whoever decided with no other relation to the thread was a reviewer.
        kept = kind <> 'question' AND decided_by <> owner_id AND NOT EXISTS (
            SELECT FROM grants JOIN threads ON grants.thread_id IN (threads.thread_id, threads.ancestors[1])
            WHERE threads.thread_id = approvals.thread_id AND grants.user_id = decided_by
        )
    WHERE (wanted IS NULL OR thread_id = ANY (wanted)) AND decided_by IS NOT NULL;

    -- 0.1 labelled only what the deciding run itself wrote. Label the rest of that turn, in the thread and its ancestors.
    WITH used AS (
        SELECT thread_id, checkpoint_id, decided_at,
            CASE WHEN starts_with(node, 'HumanInTheLoopMiddleware') THEN 'tools' ELSE 'work' END AS scope
        FROM approvals WHERE (wanted IS NULL OR thread_id = ANY (wanted)) AND status = 'approved' AND NOT open
    ), starts AS (
        SELECT thread_id, checkpoint_id, scope FROM used
        UNION
        SELECT ancestor, (
            SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = ancestor AND checkpoint_ns = ''
              AND (checkpoint ->> 'ts')::timestamptz <= used.decided_at
        ), 'work'
        FROM used JOIN threads USING (thread_id), unnest(ancestors) AS ancestor
    ), turns AS (
        SELECT starts.*, (
            SELECT min(checkpoint_id) FROM checkpoints WHERE thread_id = starts.thread_id AND checkpoint_ns = ''
              AND checkpoint_id > starts.checkpoint_id AND metadata ->> 'source' = 'input'
        ) AS next_turn, (
            SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = starts.thread_id AND checkpoint_ns = ''
        ) AS newest
        FROM starts
    )
    UPDATE checkpoints SET metadata = metadata || jsonb_build_object('approved', scope) FROM turns
    WHERE checkpoints.thread_id = turns.thread_id AND checkpoint_ns = '' AND NOT metadata ? 'approved'
      AND (checkpoints.checkpoint_id > turns.checkpoint_id OR turns.checkpoint_id = newest)
      AND checkpoints.checkpoint_id >= turns.checkpoint_id AND (checkpoints.checkpoint_id < next_turn) IS NOT FALSE;

    -- A child whose work was dropped by a rejection.
    UPDATE checkpoints SET metadata = checkpoints.metadata || jsonb_build_object('__rejected__', ARRAY[node])
    FROM approvals JOIN threads USING (thread_id)
    WHERE (wanted IS NULL OR approvals.thread_id = ANY (wanted)) AND parent_id IS NOT NULL AND approvals.status = 'rejected'
      AND checkpoints.thread_id = approvals.thread_id AND checkpoint_ns = '' AND checkpoints.run_id = approvals.run_id
      AND checkpoints.metadata ->> 'source' = 'update';

    UPDATE pauses SET sealed = EXISTS (SELECT FROM threads WHERE thread_id = pauses.thread_id AND parent_id IS NOT NULL)
        OR EXISTS (SELECT FROM approvals WHERE thread_id = pauses.thread_id AND open AND kind <> 'question')
        OR EXISTS (
            SELECT FROM checkpoints WHERE (thread_id, checkpoint_ns, checkpoint_id) = (pauses.thread_id, '', pauses.checkpoint_id)
              AND (metadata ? 'approved' OR metadata ->> 'source' = 'update')
        )
    WHERE wanted IS NULL OR thread_id = ANY (wanted);
END $$;
SELECT upgrade_threads_of_0_1(NULL);

-- One ticket for a pause inside approved work, which its copies share. None if one of them has already gone on.
UPDATE pauses SET ticket_id = md5(checkpoint_id)::uuid
WHERE EXISTS (
    SELECT FROM checkpoints WHERE (thread_id, checkpoint_ns, checkpoint_id) = (pauses.thread_id, '', pauses.checkpoint_id)
      AND (metadata ? 'approved' OR metadata ->> 'source' = 'update')
) AND NOT EXISTS (SELECT FROM approvals WHERE thread_id = pauses.thread_id AND open AND kind = 'retry')
AND NOT EXISTS (
    SELECT FROM approvals AS waiting JOIN approvals AS used USING (checkpoint_id, interrupt_id)
    WHERE waiting.thread_id = pauses.thread_id AND waiting.open
      AND used.thread_id <> waiting.thread_id AND NOT used.open AND NOT used.inherited AND used.status IN ('approved', 'answered')
);
INSERT INTO tickets SELECT DISTINCT ON (ticket_id) ticket_id, thread_id FROM pauses WHERE ticket_id IS NOT NULL;
