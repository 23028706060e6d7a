/** Longer than most handlers run, and shorter than a handler's first statement waits. */
const LOCK_SECONDS = 25;

/**
 * An event's key is the hash of its id, followed by the hash of all that identifies it. 0.1.0 reads and writes the first
 * half alone, so that half names the row, and `event` says what the row stands for:
 *
 * - NULL: every event with that id, since 0.1.0 wrote it.
 * - The second half of a key: that one event.
 * - Empty: several events share the id. Each has a row under its whole key, and none of those outlasts this one.
 */
export function inboxEvents(schema: string): string {
  return `
DECLARE
  usual_timeout text := current_setting('lock_timeout');
BEGIN
  PERFORM set_config('lock_timeout', '${LOCK_SECONDS}s', true);
  ALTER TABLE ${schema}.inbox ADD COLUMN event bytea;
  PERFORM set_config('lock_timeout', usual_timeout, true);
EXCEPTION WHEN lock_not_available THEN
  RAISE lock_not_available USING MESSAGE =
    'lanebus cannot add a column to the inbox while a handler or a backup that uses it goes on. Let that end, and start again';
END;

-- Takes keys of 64 bytes, end to end in hexadecimal, and gives a digit for each: 1 if it is new. With no retention they never
-- expire. Each statement sees the rows of a transaction that an earlier one waited for. A function keeps its plans.
CREATE FUNCTION ${schema}.inbox_record(space text, owner text, keys text, retention_ms float8) RETURNS text
LANGUAGE plpgsql AS $function$
DECLARE
  expiry timestamptz := coalesce(now() + retention_ms * interval '1 millisecond', 'infinity');
  packed bytea := decode(keys, 'hex');
  key bytea;
  known record;
  is_new boolean;
  answer text := '';
BEGIN
  FOR place IN 1..length(packed) BY 64 LOOP
    key := substr(packed, place, 64);
    -- It goes round again if the sweep takes the row between the two statements.
    LOOP
      INSERT INTO ${schema}.inbox (namespace, group_name, id_hash, expires_at, event)
      VALUES (space, owner, substr(key, 1, 32), expiry, substr(key, 33)) ON CONFLICT DO NOTHING;
      is_new := FOUND;
      EXIT WHEN is_new;
      SELECT id_hash, expires_at, event INTO known FROM ${schema}.inbox
      WHERE namespace = space AND group_name = owner AND id_hash = substr(key, 1, 32) FOR UPDATE;
      CONTINUE WHEN NOT FOUND;
      EXIT WHEN known.event IS NULL OR known.event = substr(key, 33);
      INSERT INTO ${schema}.inbox (namespace, group_name, id_hash, expires_at) VALUES (space, owner, key, expiry)
        ON CONFLICT DO NOTHING;
      is_new := FOUND;
      EXIT WHEN NOT is_new;
      IF known.event <> '' THEN
        INSERT INTO ${schema}.inbox (namespace, group_name, id_hash, expires_at)
        VALUES (space, owner, known.id_hash || known.event, known.expires_at)
        ON CONFLICT (namespace, group_name, id_hash) DO UPDATE SET expires_at = excluded.expires_at;
      END IF;
      UPDATE ${schema}.inbox SET event = '', expires_at = greatest(expires_at, expiry)
      WHERE namespace = space AND group_name = owner AND id_hash = known.id_hash;
      EXIT;
    END LOOP;
    answer := answer || CASE WHEN is_new THEN '1' ELSE '0' END;
  END LOOP;
  RETURN answer;
END $function$;
`;
}

/**
 * An expression that is above 0 if group $2 of namespace $1 has recorded the event of this key. It has a look-up for each
 * row, since on stale statistics PostgreSQL reads all of the group's rows for an IN or an OR.
 */
export function countRecords(schema: string, key: string): string {
  const count = (idHash: string): string => `(
    SELECT count(*) FROM ${schema}.inbox WHERE namespace = $1 AND group_name = $2 AND id_hash = ${idHash}
      AND (inbox.event IS NULL OR inbox.event = substr(${key}, 33)))`;
  return `${count(`substr(${key}, 1, 32)`)} + ${count(key)}`;
}
