-- All of these run under the lock of the thread's row.

CREATE FUNCTION approval_status(status text, expires_at timestamptz) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN status = 'pending' AND expires_at <= now() THEN 'expired' ELSE status END
$$;

-- Every other kind takes an entitled person's decision. PostgreSQL inlines this, so it matches the indexes' expression.
CREATE FUNCTION is_question(kind text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT kind = 'question'
$$;

-- Opens an approval for each gate of a PauseRow that has none.
CREATE FUNCTION open_approvals(thread threads, run uuid, pause jsonb, payload bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO approvals (
        thread_id, tenant_id, owner_id, requested_run_id, graph_id, assistant_id, requested_by, checkpoint_id, kind,
        node, interrupt_id, source, approvals_required, webhook, value, response_schema, expires_at
    )
    SELECT thread.thread_id, thread.tenant_id, thread.user_id, run, pause ->> 'graph_id', (pause ->> 'assistant_id')::uuid,
        pause ->> 'user_id', pause ->> 'checkpoint_id', kind, node, interrupt_id, source, approvals_required, webhook,
        slice(payload, value), slice(payload, response_schema), now() + make_interval(secs => lifetime)
    FROM jsonb_to_recordset(pause -> 'approvals') AS gate (
        kind text, node text, interrupt_id text, source jsonb, approvals_required integer, webhook text, value jsonb,
        response_schema jsonb, lifetime float8
    )
    ON CONFLICT DO NOTHING;
END $$;

-- Closes the thread's open approvals, but for those that are among the gates of `pause`. A decision that no run has
-- used is void, so its record must not say who decided. A rejection stands all the same. A question that is now an
-- approval is closed too, so that it gets a new record.
CREATE FUNCTION close_approvals(thread text, pause jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE approvals SET open = false, run_id = NULL,
        decided_by = CASE WHEN status = 'rejected' THEN decided_by END,
        decided_at = CASE WHEN status = 'rejected' THEN decided_at END,
        status = CASE WHEN approval_status(status, expires_at) IN ('expired', 'rejected')
            THEN approval_status(status, expires_at) ELSE 'superseded' END
    WHERE thread_id = thread AND open AND (
        approval_status(status, expires_at) = 'expired' OR (
            checkpoint_id = pause ->> 'checkpoint_id' AND requested_by = pause ->> 'user_id'
            AND pause -> 'approvals' @> jsonb_build_array(jsonb_strip_nulls(jsonb_build_object(
                'interrupt_id', interrupt_id, 'kind', CASE WHEN is_question(kind) THEN kind END
            )))
        ) IS NOT TRUE
    );
END $$;

-- Makes `pause`, a PauseRow or NULL, the thread's only one, with one open approval for each of its gates.
CREATE FUNCTION replace_pause(thread threads, run uuid, pause jsonb, new_ticket uuid, payload bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM close_approvals(thread.thread_id, pause);
    -- These answers never reached their node, so their records must not say that the work was approved and done.
    -- After a takeover or a wait for a child, an earlier attempt may have used them.
    UPDATE approvals SET status = 'superseded', decided_by = NULL, decided_at = NULL
    WHERE pause IS NOT NULL AND thread_id = thread.thread_id AND run_id = run AND status = 'approved'
      AND jsonb_path_query_array(pause, '$.approvals[*].source.voids[*]') ? interrupt_id
      AND (SELECT attempt = 1 FROM runs WHERE run_id = run);
    DELETE FROM pauses WHERE thread_id = thread.thread_id;
    DELETE FROM tickets
    WHERE thread_id = thread.thread_id AND ticket_id IS DISTINCT FROM (pause ->> 'ticket_id')::uuid;
    IF pause IS NULL OR thread.temporary THEN
        RETURN;
    END IF;
    INSERT INTO tickets (ticket_id, thread_id) SELECT new_ticket, thread.thread_id WHERE new_ticket IS NOT NULL;
    INSERT INTO pauses (thread_id, tenant_id, user_id, graph_id, assistant_id, checkpoint_id, request, sealed, ticket_id, edit)
    VALUES (
        thread.thread_id, thread.tenant_id, pause ->> 'user_id', pause ->> 'graph_id', (pause ->> 'assistant_id')::uuid,
        pause ->> 'checkpoint_id', slice(payload, pause -> 'request'), (pause -> 'pins_config')::boolean,
        (pause ->> 'ticket_id')::uuid, nullif(pause -> 'edit', 'null')
    );
    PERFORM open_approvals(thread, run, pause, payload);
END $$;

-- Whether each of these VoteRows is for a pending approval that its voter has not already given this answer to.
-- A vote that was worked out before someone else refused a call would undo that refusal.
CREATE FUNCTION may_cast_votes(thread text, new_votes jsonb, payload bytea) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT count(*) = jsonb_array_length(new_votes) FROM jsonb_array_elements(new_votes) AS vote
    JOIN approvals ON approval_id = (vote ->> 'approval_id')::uuid
    WHERE thread_id = thread AND open AND approval_status(status, expires_at) = 'pending'
      AND (vote ->> 'status' <> 'approved' OR vote -> 'refused_calls' @> to_jsonb(refused_calls)) AND NOT (
        vote ->> 'status' = 'approved' AND vote ->> 'user_id' = ANY (approved_by)
        AND decision_value IS NOT DISTINCT FROM slice(payload, vote -> 'answer')
    )
$$;

-- Those of `approved_by` who are not blocked and, with `needs_grant`, may still approve on the thread.
CREATE FUNCTION valid_approvers(approval approvals, needs_grant boolean) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT voter FROM unnest(approval.approved_by) WITH ORDINALITY AS each (voter, position)
        WHERE NOT EXISTS (SELECT FROM blocks WHERE (tenant_id, kind, name) = (approval.tenant_id, 'user', voter))
          AND (NOT needs_grant OR voter = approval.owner_id OR (
              SELECT 'thread:approve' = ANY (permissions) FROM grants WHERE user_id = voter AND thread_id IN (
                  approval.thread_id, (SELECT ancestors[1] FROM threads WHERE thread_id = approval.thread_id)
              ) ORDER BY thread_id <> approval.thread_id LIMIT 1
          ))
        ORDER BY position
    )
$$;

-- Counts VoteRows. The one that completes an approval makes `run` the run that carries it out. An approval with
-- another answer than the earlier ones starts the count again, since nobody else has seen that answer.
CREATE FUNCTION cast_votes(thread text, run uuid, new_votes jsonb, payload bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    vote jsonb;
    answer bytea;
    approval approvals;
    agreed boolean;
    approvers text[];
BEGIN
    FOR vote IN SELECT jsonb_array_elements(new_votes) LOOP
        answer := slice(payload, vote -> 'answer');
        SELECT * INTO STRICT approval FROM approvals
        WHERE thread_id = thread AND open AND interrupt_id = vote ->> 'interrupt_id';
        agreed := approval.decision_value IS NOT DISTINCT FROM answer;
        approvers := CASE WHEN vote ->> 'status' <> 'approved' THEN approval.approved_by
            WHEN agreed THEN valid_approvers(approval, (vote -> 'needs_grant')::boolean) || (vote ->> 'user_id')
            ELSE ARRAY[vote ->> 'user_id'] END;
        UPDATE approvals SET approved_by = approvers, decision_value = answer, kept = (vote -> 'outlives_thread')::boolean,
            votes = coalesce(votes || ','::bytea, '') || slice(payload, vote -> 'entry'),
            voters = array_remove(voters, vote ->> 'user_id') || (vote ->> 'user_id'),
            refused_calls = CASE WHEN vote ->> 'status' <> 'approved' THEN refused_calls
                ELSE ARRAY(SELECT jsonb_array_elements(vote -> 'refused_calls')::integer) END,
            comment = nullif(concat_ws(E'\n', CASE WHEN agreed THEN comment END, vote ->> 'comment'), ''),
            approvals_required = CASE WHEN vote ->> 'status' = 'approved' THEN (vote -> 'required')::integer
                ELSE approvals_required END
        WHERE approval_id = approval.approval_id;
        UPDATE approvals SET status = vote ->> 'status', decided_by = vote ->> 'user_id', decided_at = clock_timestamp(),
            run_id = run
        WHERE approval_id = approval.approval_id AND (vote ->> 'status' <> 'approved' OR cardinality(approvers) >= approvals_required);
    END LOOP;
END $$;

-- A decision whose run never started has not been used. A rejection is not reopened, or the requester could undo it by
-- cancelling that run: the graph has to ask anew.
CREATE FUNCTION reopen_unused_decisions(thread text, run uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE approvals SET open = false WHERE thread_id = thread AND open AND run_id = run AND status = 'rejected';
    UPDATE approvals SET status = 'pending', decided_by = NULL, decided_at = NULL, comment = NULL, run_id = NULL,
        approved_by = CASE WHEN status = 'approved' THEN array_remove(approved_by, decided_by) ELSE '{}' END,
        decision_value = CASE WHEN status = 'approved' AND cardinality(approved_by) > 1 THEN decision_value END
    WHERE thread_id = thread AND open AND run_id = run;
END $$;

-- Spends the pause's ticket and uses up the run's decisions. `step` is a Begin. False if the ticket was needed, and a
-- copy of the thread has spent it first.
CREATE FUNCTION begin_run(thread text, run uuid, has_begun boolean, step jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- A ticket that is locked is being spent, and waiting for it could deadlock two batches.
    DELETE FROM tickets
    WHERE ticket_id = (SELECT ticket_id FROM tickets WHERE ticket_id = (step ->> 'ticket_id')::uuid FOR UPDATE SKIP LOCKED);
    IF NOT FOUND AND (step -> 'needs_ticket')::boolean AND NOT has_begun THEN
        RETURN false;
    END IF;
    UPDATE approvals SET open = false WHERE thread_id = thread AND open AND run_id = run;
    IF (step -> 'supersede')::boolean THEN
        PERFORM close_approvals(thread, NULL);
    END IF;
    IF (step -> 'approved_retry')::boolean THEN
        UPDATE effects SET in_doubt = false WHERE thread_id = ANY (family_of(thread)) AND starts_with(effect_id, 'child:');
    END IF;
    DELETE FROM pauses WHERE thread_id = thread AND run IS NULL;  -- what an edit has changed is nobody's request
    UPDATE runs SET begun = true, broken = false, authority = nullif(step -> 'authority', 'null') WHERE run_id = run;
    RETURN true;
END $$;

-- Where other people decide, the record of their decision is not the owner's to delete.
CREATE OR REPLACE FUNCTION keep_decisions_of_deleted_thread() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM approvals WHERE thread_id = OLD.thread_id AND kept) THEN
        PERFORM close_approvals(OLD.thread_id, NULL);
        UPDATE approvals SET deleted_thread_id = thread_id, thread_id = NULL WHERE thread_id = OLD.thread_id AND kept;
    END IF;
    RETURN OLD;
END $$;
