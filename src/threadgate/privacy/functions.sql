-- Deletes threads, given as [thread_id, owner] pairs, and gives up what the archive has under the same ids.
-- The records of reviewers' decisions go too only `with_records`.
CREATE FUNCTION erase_threads(
    tenant text, wanted jsonb, entry jsonb, with_records boolean, OUT erased integer, OUT busy boolean, OUT objects text[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    item record;
    family text[] := ARRAY(SELECT unnest(family_of(pair ->> 0)) FROM jsonb_array_elements(wanted) AS pair);
    live text[];
    archived text[];
    archived_children text[];
    entries jsonb[] := '{}';
BEGIN
    -- In the order of their ids, as a group commit locks them.
    SELECT coalesce(bool_or(open_runs > 0), false), array_agg(thread_id) INTO busy, live FROM (
        SELECT thread_id, open_runs FROM threads WHERE thread_id = ANY (family) ORDER BY thread_id FOR UPDATE
    ) AS locked;
    objects := '{}';
    FOR item IN SELECT pair ->> 0 AS thread_id, pair ->> 1 AS owner_id FROM jsonb_array_elements(wanted) AS pair LOOP
        WITH given_up AS (
            UPDATE archives SET kept = false
            WHERE thread_id = item.thread_id AND tenant_id || '' = tenant AND user_id || '' = item.owner_id
            RETURNING object, children
        )
        SELECT array_agg(object), ARRAY(SELECT unnest(children) FROM given_up) INTO archived, archived_children
        FROM given_up;
        family := family || archived_children;
        objects := objects || archived;
        DELETE FROM threads
        WHERE thread_id = item.thread_id AND tenant_id || '' = tenant AND user_id || '' = item.owner_id;
        -- A child has already gone if its parent came earlier in the list.
        IF FOUND OR archived IS NOT NULL
           OR item.thread_id = ANY (live) AND NOT EXISTS (SELECT FROM threads WHERE thread_id = item.thread_id)
           OR EXISTS (  -- the caller takes it out of its root's object
               SELECT FROM archives WHERE children @> ARRAY[item.thread_id]
                 AND tenant_id || '' = tenant AND user_id || '' = item.owner_id
           ) THEN
            entries := entries || (entry || jsonb_build_object(
                'thread_id', item.thread_id, 'detail', jsonb_build_object('owner_id', item.owner_id)
            ));
        END IF;
    END LOOP;
    IF with_records THEN
        DELETE FROM approvals WHERE deleted_thread_id = ANY (family) AND tenant_id || '' = tenant;
    END IF;
    erased := record_audit(to_jsonb(entries));
END $$;

-- Takes a user's votes out of the approvals that no run has used yet. The other votes stand, unless their answer may
-- hold the words with which this user refused a tool call.
CREATE FUNCTION withdraw_votes(tenant text, person text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    thread text;
BEGIN
    FOR thread IN
        SELECT DISTINCT thread_id FROM approvals
        WHERE tenant_id = tenant AND open AND person = ANY (approved_by || voters) ORDER BY thread_id
    LOOP
        PERFORM FROM threads WHERE thread_id = thread FOR NO KEY UPDATE;
        UPDATE approvals SET voters = array_remove(voters, person) || person,  -- so that the erasure finds their comment
            approved_by = CASE WHEN refused_calls = '{}' THEN array_remove(approved_by, person) ELSE '{}' END
        WHERE thread_id = thread AND open AND person = ANY (approved_by || voters);
    END LOOP;
END $$;

-- Closes what a user has asked for on other people's threads, which would go on as them and with their config.
CREATE FUNCTION withdraw_requests(tenant text, person text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    thread text;
BEGIN
    FOR thread IN SELECT thread_id FROM pauses WHERE tenant_id = tenant AND user_id = person ORDER BY thread_id LOOP
        PERFORM FROM threads WHERE thread_id = thread FOR NO KEY UPDATE;
        DELETE FROM pauses WHERE thread_id = thread AND user_id = person;
        IF FOUND THEN
            PERFORM close_approvals(thread, NULL);
        END IF;
    END LOOP;
END $$;
