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
UPDATE runs SET authority = jsonb_strip_nulls(jsonb_build_object('approved', approved, 'approved_by', (
    SELECT min(decided_by) FROM approvals
    WHERE (thread_id, run_id, status) = (runs.thread_id, runs.run_id, 'approved') AND decision_value <> 'false'
)))
WHERE approved IS NOT NULL AND status IN ('pending', 'running');

-- 0.1 asked a child's ancestors whether it was inside approved work. Now an unfinished child carries that itself.
WITH handed_down AS (
    SELECT threads.thread_id, jsonb_build_object(
        'approved', 'work', '__inherited__', jsonb_build_object('own', false, 'graphs', jsonb_agg(newest.graph_id))
    ) AS labels
    FROM threads, unnest(ancestors) AS ancestor, LATERAL (
        SELECT graph_id, approved FROM runs WHERE thread_id = ancestor AND attempt > 0 ORDER BY created_at DESC LIMIT 1
    ) AS newest
    WHERE newest.approved IS NOT NULL AND (open_runs > 0 OR status <> 'idle') GROUP BY threads.thread_id
), labelled AS (
    UPDATE checkpoints SET metadata = metadata || labels FROM handed_down
    WHERE checkpoints.thread_id = handed_down.thread_id AND checkpoint_ns = '' AND NOT metadata ? 'approved'
      AND checkpoint_id = (
          SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = handed_down.thread_id AND checkpoint_ns = ''
      )
)
UPDATE runs SET authority = labels FROM handed_down
WHERE runs.thread_id = handed_down.thread_id AND status IN ('pending', 'running') AND authority IS NULL;

-- 0.1 recorded `resume: false` as an approval. RunSpec.from_row corrects the queued run that holds it.
UPDATE approvals SET status = 'rejected' WHERE open AND status = 'approved' AND decision_value = 'false';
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
            -- A copy's record names nobody. The original's does, unless different people approved different copies.
            CASE WHEN NOT inherited THEN yes_by WHEN min(yes_by) OVER gate = max(yes_by) OVER gate THEN min(yes_by) OVER gate
                END AS decider,
            CASE WHEN starts_with(node, 'HumanInTheLoopMiddleware') THEN 'tools' ELSE 'work' END AS scope
        FROM approvals, LATERAL (SELECT CASE WHEN decision_value <> 'false' THEN decided_by END AS yes_by) AS answer
        WHERE (wanted IS NULL OR thread_id = ANY (wanted)) AND status = 'approved' AND NOT open
        WINDOW gate AS (PARTITION BY tenant_id, checkpoint_id, interrupt_id)
    ), starts AS (
        SELECT thread_id, checkpoint_id, scope, decider, decided_at FROM used
        UNION
        SELECT ancestor, (
            SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = ancestor AND checkpoint_ns = ''
              AND (checkpoint ->> 'ts')::timestamptz <= used.decided_at
        ), 'work', decider, decided_at
        FROM used JOIN threads USING (thread_id), unnest(ancestors) AS ancestor
    ), turns AS (
        SELECT starts.*, (
            SELECT min(checkpoint_id) FROM checkpoints WHERE thread_id = starts.thread_id AND checkpoint_ns = ''
              AND checkpoint_id > starts.checkpoint_id AND metadata ->> 'source' = 'input'
        ) AS next_turn, (
            SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = starts.thread_id AND checkpoint_ns = ''
        ) AS newest
        FROM starts
    ), covered AS (  -- by several decisions, a checkpoint takes the widest scope and the last decider
        SELECT thread_id, checkpoints.checkpoint_id, CASE WHEN bool_or(scope = 'work') THEN 'work' ELSE 'tools' END AS scope,
            (array_agg(decider ORDER BY decided_at DESC NULLS LAST))[1] AS decider
        FROM turns JOIN checkpoints USING (thread_id)
        WHERE checkpoint_ns = '' AND (checkpoints.checkpoint_id > turns.checkpoint_id OR turns.checkpoint_id = newest)
          AND checkpoints.checkpoint_id >= turns.checkpoint_id AND (checkpoints.checkpoint_id < next_turn) IS NOT FALSE
        GROUP BY 1, 2
    )
    UPDATE checkpoints SET metadata = jsonb_strip_nulls(jsonb_build_object('approved', scope, 'approved_by', decider)) || metadata
    FROM covered
    WHERE (checkpoints.thread_id, checkpoint_ns, checkpoints.checkpoint_id) = (covered.thread_id, '', covered.checkpoint_id);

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

-- A state edit that awaits its one continuation. 0.1 kept no request for it, so this one is nobody's, and whoever
-- continues does so as themselves. A copy has a closed record at the edit, and gets none.
INSERT INTO pauses
SELECT thread_id, tenant_id, '', graph_id, gen_random_uuid(), newest.checkpoint_id, convert_to(jsonb_build_object(
    'actor', jsonb_build_object('identity', '', 'tenant_id', tenant_id, 'permissions', '[]'::jsonb, 'roles', '[]'::jsonb, 'display_name', '')
)::text, 'UTF8'), true, gen_random_uuid(), '{}'
FROM threads, LATERAL (
    SELECT checkpoint_id, metadata ->> 'source' AS source FROM checkpoints
    WHERE thread_id = threads.thread_id AND checkpoint_ns = '' ORDER BY checkpoint_id DESC LIMIT 1
) AS newest
WHERE status = 'interrupted' AND graph_id IS NOT NULL AND source = 'update'
  AND NOT EXISTS (SELECT FROM approvals WHERE thread_id = threads.thread_id AND (open OR checkpoint_id = newest.checkpoint_id))
  AND NOT EXISTS (SELECT FROM runs WHERE thread_id = threads.thread_id AND begun AND status IN ('pending', 'running'));

INSERT INTO tickets SELECT DISTINCT ON (ticket_id) ticket_id, thread_id FROM pauses WHERE ticket_id IS NOT NULL;
