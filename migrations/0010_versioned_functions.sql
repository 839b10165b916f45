-- Replicas of 0.1 call functions that this file drops, so none may be running.
DO $$
DECLARE
    last_seen timestamptz := (SELECT max(seen_at) FROM workers);
BEGIN
    -- One that was killed a moment ago looks alive until its lease has run out. A live one renews it long before.
    WHILE EXISTS (SELECT FROM workers WHERE seen_at + lease > clock_timestamp()) LOOP
        IF (SELECT max(seen_at) FROM workers) IS DISTINCT FROM last_seen THEN
            RAISE 'a replica of Threadgate 0.1 is still running. Stop all of them for this one upgrade, then start the new version.';
        END IF;
        PERFORM pg_sleep(0.1);
    END LOOP;
END $$;

-- From here on, functions are installed from the .sql files beside their features, under versioned names.
DROP FUNCTION
    labelled_threads, erase_checkpoints, has_checkpoints, slice, approval_status, record_audit, reopen_unused_decisions,
    cancel_runs, delete_run, exceeded_quota, count_against_rate, admit_run, admit_runs, admit_all_runs,
    is_next_on_its_thread, claim_runs, has_room_for_suspect, requeue_run, heartbeat, store_checkpoint_rows,
    close_approvals, settle_thread, finish_run, commit_changes, add_assistant_version, copy_thread, family_of,
    standing_of, is_held, stored_bytes, page_of_threads, mark_threads, delete_expired_threads, erase_threads,
    adopt_thread, values_at_versions, blobs_with_bases, rewrite_values, prune_checkpoints, child_thread, is_unsettled,
    child_status, approved_ancestors, wake_parents, cancel_children;

CREATE TABLE function_versions (
    version      text PRIMARY KEY,
    installed_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

DELETE FROM workers;
ALTER TABLE workers ADD COLUMN function_version text NOT NULL;
