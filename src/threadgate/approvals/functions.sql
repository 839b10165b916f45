CREATE FUNCTION approval_status(status text, expires_at timestamptz) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN status = 'pending' AND expires_at <= now() THEN 'expired' ELSE status END
$$;

-- A decision whose run never started has not been used.
CREATE FUNCTION reopen_unused_decisions(thread text, run uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE approvals
    SET status = 'pending', decided_by = NULL, decided_at = NULL, decision_value = NULL, comment = NULL, run_id = NULL
    WHERE thread_id = thread AND open AND run_id = run;
END $$;

-- Closes the thread's open approvals, but for those at the gates listed in `keep`.
CREATE FUNCTION close_approvals(thread text, keep jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE approvals SET open = false, pinned = NULL,
        status = CASE WHEN approval_status(status, expires_at) = 'expired' THEN 'expired' ELSE 'superseded' END
    WHERE thread_id = thread AND open AND (
        approval_status(status, expires_at) = 'expired'
        OR NOT keep @> jsonb_build_array(jsonb_build_object('checkpoint_id', checkpoint_id, 'interrupt_id', interrupt_id))
    );
END $$;
