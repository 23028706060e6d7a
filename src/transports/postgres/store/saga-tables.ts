/** A released migration never changes. */
export function sagaTables(schema: string): string {
  return `
-- A key can be too long for an index once it is escaped, so rows go by its SHA-256.
CREATE TABLE ${schema}.saga_states (
  namespace text,
  saga text,
  key_hash bytea,
  key bytea NOT NULL,
  version text NOT NULL,
  state bytea,
  PRIMARY KEY (namespace, saga, key_hash)
) WITH (fillfactor = 80);

-- sent_at is when a timer first went to the outbox, and send_at when it goes next, if ever.
CREATE TABLE ${schema}.saga_timers (
  namespace text,
  saga text,
  key_hash bytea,
  name text COLLATE "C",
  id text NOT NULL,
  due_at timestamptz NOT NULL,
  send_at timestamptz,
  sent_at timestamptz,
  key bytea NOT NULL,
  type text NOT NULL,
  body bytea NOT NULL,
  PRIMARY KEY (namespace, saga, key_hash, name)
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000);
CREATE INDEX saga_timers_due ON ${schema}.saga_timers (namespace, saga, send_at, name) WHERE send_at IS NOT NULL;

CREATE TABLE ${schema}.saga_fences (
  namespace text,
  saga text,
  partition integer,
  holder text NOT NULL,
  PRIMARY KEY (namespace, saga, partition)
);

-- Adds rows to the outbox, in the order given, and gives their ids. Bytes are in base64.
CREATE FUNCTION ${schema}.outbox_add(space text, entries jsonb) RETURNS text[] LANGUAGE plpgsql AS $function$
DECLARE
  ids text[];
BEGIN
  WITH added AS (
    INSERT INTO ${schema}.outbox (namespace, target, type, key, recipient, token, body, delayed, due_at)
    SELECT space, entry->>'target', entry->>'type', decode(entry->>'key', 'base64'), entry->>'to', entry->>'token',
      decode(entry->>'body', 'base64'), entry->>'delay' IS NOT NULL,
      clock_timestamp() + coalesce((entry->>'delay')::float8, 0) * interval '1 millisecond'
    FROM jsonb_array_elements(entries) WITH ORDINALITY listed (entry, place) ORDER BY place RETURNING id
  ) SELECT ARRAY(SELECT id::text FROM added) INTO ids;
  RETURN ids;
END $function$;

-- Gives a letter for each step: c if it is committed, s if it is stale, and d if its event is a duplicate. The plans
-- are kept, and one that was made for an empty table must not scan it once it has grown.
CREATE FUNCTION ${schema}.saga_commit(space text, owner text, steps jsonb, retention_ms float8) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $function$
DECLARE
  step jsonb;
  hashed bytea;
  is_fresh boolean;
  is_added boolean;
  moment timestamptz := clock_timestamp();
  answer text := '';
BEGIN
  FOR step IN SELECT jsonb_array_elements(steps) LOOP
    hashed := decode(step->>'hash', 'hex');
    is_fresh := true;
    is_added := false;
    IF step->>'holder' IS NOT NULL THEN
      PERFORM FROM ${schema}.saga_fences WHERE namespace = space AND saga = owner
        AND partition = (step->>'partition')::integer AND holder = step->>'holder' FOR SHARE;
      is_fresh := FOUND;
    END IF;
    IF is_fresh AND step->>'expected' IS NOT NULL THEN
      PERFORM FROM ${schema}.saga_states WHERE namespace = space AND saga = owner AND key_hash = hashed
        AND version = step->>'expected' FOR UPDATE;
      is_fresh := FOUND;
    ELSIF is_fresh THEN
      -- Even for a key that is to stay absent, since only an insert waits for a rival's.
      INSERT INTO ${schema}.saga_states (namespace, saga, key_hash, key, version, state)
      VALUES (space, owner, hashed, decode(step->>'key', 'base64'), coalesce(step->>'version', ''),
        decode(step->>'state', 'base64'))
      ON CONFLICT DO NOTHING;
      is_fresh := FOUND;
      is_added := FOUND;
    END IF;
    IF NOT is_fresh THEN
      answer := answer || 's';
      CONTINUE;
    END IF;
    IF step->>'event' IS NOT NULL THEN
      is_fresh := ${schema}.inbox_record(space, owner, step->>'event', retention_ms) = '1';
    END IF;
    IF is_fresh AND step->>'version' IS NULL OR NOT is_fresh AND is_added THEN
      DELETE FROM ${schema}.saga_states WHERE namespace = space AND saga = owner AND key_hash = hashed;
    ELSIF is_fresh AND NOT is_added THEN
      UPDATE ${schema}.saga_states SET version = step->>'version', state = decode(step->>'state', 'base64')
      WHERE namespace = space AND saga = owner AND key_hash = hashed;
    END IF;
    IF NOT is_fresh THEN
      answer := answer || 'd';
      CONTINUE;
    END IF;
    IF step->'clear' <> '[]' THEN
      DELETE FROM ${schema}.saga_timers WHERE namespace = space AND saga = owner AND key_hash = hashed
        AND jsonb_exists(step->'clear', name);
    END IF;
    IF step->'set' <> '[]' THEN
      INSERT INTO ${schema}.saga_timers (namespace, saga, key_hash, name, id, due_at, send_at, key, type, body)
      SELECT space, owner, hashed, timer->>'name', timer->>'id', due, due, decode(step->>'key', 'base64'),
        timer->>'type', decode(timer->>'body', 'base64')
      FROM jsonb_array_elements(step->'set') timer, coalesce(
        to_timestamp((timer->>'at')::float8 / 1000), moment + (timer->>'after')::float8 * interval '1 millisecond'
      ) due;
    END IF;
    IF step->'publishes' <> '[]' THEN
      PERFORM ${schema}.outbox_add(space, step->'publishes');
    END IF;
    answer := answer || 'c';
  END LOOP;
  RETURN answer;
END $function$;
`;
}
