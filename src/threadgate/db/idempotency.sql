-- Stores an Idempotency-Key in the statement that does its request's work. `key_row` is a KeyRow, or NULL for none.
-- If a twin request has stored it first, the unique violation undoes this one's work.
CREATE FUNCTION remember_key(key_row jsonb, thread text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO idempotency_keys (tenant_id, user_id, key, digest, thread_id, created_id)
    SELECT given.tenant_id, given.user_id, given.key, given.digest, thread, given.created_id
    FROM jsonb_populate_record(NULL::idempotency_keys, key_row) AS given
    WHERE given.key IS NOT NULL AND NOT EXISTS (  -- this same statement, sent again
        SELECT FROM idempotency_keys AS stored WHERE (stored.tenant_id, stored.user_id, stored.key, stored.created_id)
            = (given.tenant_id, given.user_id, given.key, given.created_id)
    );
END $$;
