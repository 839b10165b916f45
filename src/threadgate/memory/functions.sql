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

-- Called once the item's row is locked. A function takes a new snapshot, so it also finds the vectors of a write that
-- the caller has waited for.
CREATE FUNCTION drop_vectors_of(item_prefix text, item_key text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM store_vectors WHERE prefix = item_prefix AND key = item_key;
    RETURN true;
END $$;
