-- Fails the statement that calls it unless the thread still has this fence. Without the lock, that statement could
-- commit after an erasure or a takeover has.
CREATE FUNCTION require_fence(thread text, held_fence bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM threads WHERE thread_id = thread AND fence = held_fence FOR SHARE;
    IF NOT FOUND THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'the thread has another fence';
    END IF;
    RETURN true;
END $$;
