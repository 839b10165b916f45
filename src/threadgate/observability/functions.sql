CREATE FUNCTION record_audit(entries jsonb) RETURNS bigint LANGUAGE sql AS $$
    WITH recorded AS (
        INSERT INTO audit (tenant_id, user_id, session_id, thread_id, run_id, request_id, action, detail)
        SELECT tenant_id, user_id, session_id, thread_id, run_id, request_id, action, detail
        FROM jsonb_populate_recordset(NULL::audit, entries)
        RETURNING tenant_id, action
    ), counted AS (
        INSERT INTO denial_counts
        SELECT tenant_id, count(*) FROM recorded WHERE action = 'denied' GROUP BY 1 ORDER BY 1
        ON CONFLICT (tenant_id) DO UPDATE SET denials = denial_counts.denials + excluded.denials
    )
    SELECT count(*) FROM recorded
$$;

CREATE OR REPLACE FUNCTION refuse_audit_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'the audit is append-only';
END $$;
