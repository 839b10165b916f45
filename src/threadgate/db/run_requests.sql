-- Fails the transaction unless the run is under way. A row lock would do as well as this one, but could deadlock with
-- the locks that the transaction goes on to take.
CREATE FUNCTION require_running(tenant text, run uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext('threadgate run requests'), hashtext(tenant));
    IF NOT EXISTS (SELECT FROM runs WHERE run_id = run AND status = 'running') THEN
        RAISE SQLSTATE 'TGRUN' USING MESSAGE = 'the calling run has ended';
    END IF;
END $$;

-- Returns once each transaction that has passed `require_running` for this tenant has ended.
CREATE FUNCTION await_run_requests(tenant text) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtext('threadgate run requests'), hashtext(tenant))
$$;
