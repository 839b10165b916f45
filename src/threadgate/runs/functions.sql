-- Ends runs that have never started, and asks the workers of the others to. Returns the ids of both.
CREATE FUNCTION cancel_runs(thread text, wanted uuid[], action text) RETURNS SETOF uuid LANGUAGE plpgsql AS $$
DECLARE
    run record;
BEGIN
    PERFORM FROM threads WHERE thread_id = thread FOR NO KEY UPDATE;
    IF action = 'rollback' AND is_held(thread) THEN
        action := 'interrupt';
    END IF;
    FOR run IN
        SELECT run_id, attempt FROM runs
        WHERE thread_id = thread AND (status = 'pending' OR status = 'running')
          AND (wanted IS NULL OR run_id = ANY (wanted))
    LOOP
        IF run.attempt > 0 THEN
            UPDATE runs SET cancel = CASE WHEN cancel = 'rollback' THEN cancel ELSE action END WHERE run_id = run.run_id;
        ELSE
            PERFORM reopen_unused_decisions(thread, run.run_id);
            UPDATE threads
            SET open_runs = open_runs - 1, updated_at = now(), discard_at = CASE WHEN temporary THEN now() END
            WHERE thread_id = thread;
            IF action = 'rollback' THEN
                DELETE FROM runs WHERE run_id = run.run_id;
            ELSE
                UPDATE runs SET status = 'interrupted', cancel = action, private = NULL, updated_at = now()
                WHERE run_id = run.run_id;
            END IF;
        END IF;
        RETURN NEXT run.run_id;
    END LOOP;
END $$;

CREATE FUNCTION delete_run(thread text, run uuid, audit_entries jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    had_pieces boolean;
BEGIN
    PERFORM FROM threads WHERE thread_id = thread FOR NO KEY UPDATE;
    PERFORM FROM runs WHERE run_id = run AND thread_id = thread AND (attempt = 0 OR status NOT IN ('pending', 'running'));
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM cancel_runs(thread, ARRAY[run], 'rollback');
    had_pieces := EXISTS (SELECT FROM run_events WHERE run_id = run AND reference IS NOT NULL);
    DELETE FROM runs WHERE run_id = run;
    IF had_pieces THEN
        PERFORM release_pieces(thread, 0);
    END IF;
    PERFORM record_audit(audit_entries);
    RETURN true;
END $$;
