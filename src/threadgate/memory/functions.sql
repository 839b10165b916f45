-- Called once the item's row is locked. A function takes a new snapshot, so it also finds the vectors of a write that
-- the caller has waited for.
CREATE FUNCTION drop_vectors_of(item_prefix text, item_key text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM store_vectors WHERE prefix = item_prefix AND key = item_key;
    RETURN true;
END $$;
