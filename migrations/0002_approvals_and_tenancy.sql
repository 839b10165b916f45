CREATE TABLE approvals (
    approval_id      uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    thread_id        text NOT NULL REFERENCES threads ON DELETE CASCADE,
    tenant_id        text NOT NULL,
    owner_id         text NOT NULL,
    graph_id         text NOT NULL,
    assistant_id     uuid NOT NULL,
    kind             text NOT NULL CHECK (kind IN ('interrupt', 'breakpoint', 'retry', 'question')),
    node             text NOT NULL,
    checkpoint_id    text NOT NULL,
    interrupt_id     text NOT NULL,
    value            bytea NOT NULL,
    response_schema  bytea,
    -- The config and context that the paused work goes on with.
    pinned           bytea,
    -- Set when the pause came in the middle of work that had been approved.
    carries          text CHECK (carries IN ('work', 'tools')),
    status           text NOT NULL DEFAULT 'pending'
                     CHECK (status IN ('pending', 'approved', 'rejected', 'answered', 'superseded', 'expired')),
    -- The thread still stands at this gate: no run has used the decision up, or moved the thread elsewhere.
    open             boolean NOT NULL DEFAULT true,
    -- A closed record that came with a copy of a thread. It is in no inbox.
    inherited        boolean NOT NULL DEFAULT false,
    webhook          text,
    requested_by     text NOT NULL,
    requested_run_id uuid,
    decided_by       text,
    decided_at       timestamptz,
    decision_value   bytea,
    comment          text,
    run_id           uuid,
    created_at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at       timestamptz,
    CONSTRAINT secrets_end_with_the_pause CHECK (pinned IS NULL OR open)
);
CREATE UNIQUE INDEX one_open_approval_per_gate ON approvals (thread_id, checkpoint_id, interrupt_id) WHERE open;
CREATE INDEX approvals_by_thread ON approvals (thread_id, checkpoint_id);
CREATE INDEX approvals_by_owner ON approvals (tenant_id, owner_id, status, (kind = 'question'), created_at);
CREATE INDEX approvals_by_decider ON approvals (tenant_id, decided_by, status, (kind = 'question'), created_at)
    WHERE decided_by IS NOT NULL;
-- It includes what /metrics needs to count them.
CREATE INDEX pending_approvals_by_graph ON approvals (tenant_id, graph_id, created_at) INCLUDE (status, kind, expires_at)
    WHERE status = 'pending';

CREATE FUNCTION approval_status(status text, expires_at timestamptz) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN status = 'pending' AND expires_at <= now() THEN 'expired' ELSE status END
$$;

CREATE TABLE grants (
    thread_id   text NOT NULL REFERENCES threads ON DELETE CASCADE,
    tenant_id   text NOT NULL,
    user_id     text NOT NULL,
    permissions text[] NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (thread_id, user_id)
);
CREATE INDEX grants_by_user ON grants (tenant_id, user_id);

CREATE TABLE blocks (
    block_id   bigint GENERATED ALWAYS AS IDENTITY,
    tenant_id  text NOT NULL,
    kind       text NOT NULL CHECK (kind IN ('user', 'session')),
    name       text NOT NULL,
    blocked_by text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, kind, name)
);

CREATE TABLE usage (
    tenant_id     text NOT NULL,
    day           date NOT NULL,
    user_id       text NOT NULL,
    graph_id      text NOT NULL,
    runs          bigint NOT NULL,
    input_tokens  bigint NOT NULL,
    output_tokens bigint NOT NULL,
    PRIMARY KEY (tenant_id, day, user_id, graph_id)
) WITH (fillfactor = 70);
CREATE INDEX usage_by_user ON usage (tenant_id, user_id, day, graph_id);

-- The runs that a user, or with user_id = '' a whole tenant, has started in the minute from started_at.
CREATE TABLE rate_windows (
    tenant_id  text NOT NULL,
    user_id    text NOT NULL,
    started_at timestamptz NOT NULL,
    runs       integer NOT NULL,
    PRIMARY KEY (tenant_id, user_id)
);

CREATE TABLE audit (
    audit_id   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    tenant_id  text NOT NULL,
    user_id    text,
    session_id text,
    thread_id  text,
    run_id     text,
    request_id text,
    action     text NOT NULL,
    detail     jsonb NOT NULL
);
CREATE INDEX audit_by_tenant ON audit (tenant_id, created_at, audit_id);
CREATE INDEX audit_by_action ON audit (tenant_id, action, created_at, audit_id);
CREATE INDEX audit_by_user ON audit (tenant_id, user_id, created_at, audit_id);
CREATE INDEX audit_by_session ON audit (tenant_id, session_id, created_at, audit_id);
CREATE INDEX audit_by_thread ON audit (tenant_id, thread_id, created_at, audit_id);
CREATE INDEX audit_by_run ON audit (tenant_id, run_id, created_at, audit_id);
CREATE INDEX audit_by_request ON audit (tenant_id, request_id, created_at, audit_id);

CREATE TABLE denial_counts (tenant_id text PRIMARY KEY, denials bigint NOT NULL);

CREATE FUNCTION refuse_audit_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'the audit is append-only';
END $$;
CREATE TRIGGER audit_is_never_edited BEFORE UPDATE OR TRUNCATE ON audit EXECUTE FUNCTION refuse_audit_change();
CREATE TRIGGER only_denials_leave_the_audit BEFORE DELETE ON audit
    FOR EACH ROW WHEN (OLD.action <> 'denied') EXECUTE FUNCTION refuse_audit_change();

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
