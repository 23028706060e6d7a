import { routine } from "./routine.ts";

export function writing(schema: string): string {
  return `
CREATE FUNCTION ${schema}.channel(_namespace text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
  SELECT 'lanebus_' || to_hex(hashtextextended('${schema}' || _namespace, 0))
$$;

CREATE FUNCTION ${schema}.heads(_namespace text, _routes integer[]) RETURNS TABLE (route integer, head bigint)
LANGUAGE sql STABLE AS $$
  SELECT r.route, coalesce((
    SELECT e.position FROM ${schema}.events e
    WHERE e.namespace = _namespace AND e.route = r.route AND e.position > t.trimmed
    ORDER BY e.position DESC LIMIT 1
  ), t.trimmed)
  FROM unnest(_routes) r (route), coalesce((
    SELECT position FROM ${schema}.trims WHERE namespace = _namespace AND trims.route = r.route
  ), 0) t (trimmed)
$$;

-- Gives the position that new events follow. Writers take turns until they commit, so no event is visible before a
-- lower one. Positions start from the clock, so a failover or restore that loses events does not use theirs again.
CREATE FUNCTION ${schema}.begin_append(_namespace text, _routes integer[]) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
  IF current_setting('transaction_isolation') <> 'read committed' THEN
    RAISE serialization_failure USING MESSAGE = 'lanebus appends only at the READ COMMITTED level';
  END IF;
  PERFORM pg_advisory_xact_lock(hashtextextended('${schema}' || _namespace, 0)),
    pg_notify(${schema}.channel(_namespace), array_to_string(_routes, ' '));
  RETURN (
    SELECT greatest(max(head), (date_part('epoch', clock_timestamp()) * 1e6)::bigint)
    FROM ${schema}.heads(_namespace, _routes)
  );
END
$$;

-- The bodies come as one value, and _ends says where each stops. Past _deadline, the client has given up and may have
-- sent later events, which these must not follow.${routine(
    `${schema}.append(
  _namespace text, _routes integer[], _types text[], _ends integer[], _bodies bytea, _recipients text[] = NULL,
  _notes text[] = NULL, _delays double precision[] = NULL, _deadline double precision = NULL
) RETURNS void`,
    `
DECLARE
  _base bigint := ${schema}.begin_append(_namespace, ARRAY(SELECT DISTINCT unnest(_routes)));
  _now timestamptz := clock_timestamp();
BEGIN
  IF date_part('epoch', _now) * 1000 > _deadline THEN
    RAISE query_canceled USING MESSAGE = 'the append arrived too late';
  END IF;
  INSERT INTO ${schema}.events (position, due_at, route, namespace, type, recipient, note, body)
  SELECT _base + n, _now, ${COLUMNS}
  FROM ${BATCH} WHERE _delays[n] IS NULL;
  IF _delays IS NULL THEN RETURN; END IF;
  INSERT INTO ${schema}.delayed (due_at, route, namespace, type, recipient, note, body)
  SELECT _now + _delays[n] * interval '1 millisecond', ${COLUMNS}
  FROM ${BATCH} WHERE _delays[n] IS NOT NULL;
  PERFORM pg_notify(${schema}.channel(_namespace), 'delayed');
END`,
  )}

-- Moves delayed events that are due to their routes, and gives the milliseconds until the next.${routine(
    `${schema}.forward(_namespace text) RETURNS double precision`,
    `
DECLARE
  _rows tid[];
  _routes integer[];
  _base bigint;
BEGIN
  SELECT array_agg(ctid), array_agg(DISTINCT route) INTO _rows, _routes FROM (
    SELECT ctid, route, sum(length(body)) OVER (ORDER BY due_at, id ROWS UNBOUNDED PRECEDING) - length(body) AS before
    FROM ${schema}.delayed WHERE namespace = _namespace AND due_at <= now() ORDER BY due_at, id LIMIT 1000
  ) due WHERE before < 4000000;
  IF _rows IS NOT NULL THEN
    _base := ${schema}.begin_append(_namespace, _routes);
    WITH moved AS (DELETE FROM ${schema}.delayed WHERE ctid = ANY (_rows) RETURNING *)
    INSERT INTO ${schema}.events (position, due_at, route, namespace, type, recipient, note, body)
    SELECT _base + row_number() OVER (ORDER BY due_at, id), due_at, route, namespace, type, recipient, note, body
    FROM moved;
  END IF;
  RETURN (
    SELECT date_part('epoch', min(due_at) - clock_timestamp()) * 1000 FROM ${schema}.delayed WHERE namespace = _namespace
  );
END`,
  )}

-- Deletes up to _limit settled, old events from the fronts of the routes, and tells whether there may be more.${routine(
    `${schema}.trim(_namespace text, _floors bigint[], _older_than timestamptz, _limit integer) RETURNS boolean`,
    `
DECLARE
  _from bigint;
  _through bigint;
  _event record;
BEGIN
  FOR _route IN 0 .. cardinality(_floors) - 1 LOOP
    _from := coalesce((SELECT position FROM ${schema}.trims WHERE namespace = _namespace AND route = _route), 0);
    _through := _from;
    FOR _event IN
      SELECT position, due_at, length(body) AS size FROM ${schema}.events
      WHERE namespace = _namespace AND route = _route AND position > _from AND position <= _floors[_route + 1]
      ORDER BY position
    LOOP
      EXIT WHEN _event.due_at >= _older_than OR _limit <= 0;
      _through := _event.position;
      -- A large body is stored as a row for every 2 kB.
      _limit := _limit - 1 - _event.size / 2000;
    END LOOP;
    CONTINUE WHEN _through = _from;
    DELETE FROM ${schema}.events
    WHERE namespace = _namespace AND route = _route AND position > _from AND position <= _through;
    INSERT INTO ${schema}.trims AS t VALUES (_namespace, _route, _through)
    ON CONFLICT (namespace, route) DO UPDATE SET position = greatest(t.position, _through);
  END LOOP;
  RETURN _limit <= 0;
END`,
  )}`;
}

const BATCH = "unnest(_types, _recipients, _notes) WITH ORDINALITY AS batch (type, recipient, note, n)";
const COLUMNS = `_routes[n], _namespace, type, recipient, note,
    substr(_bodies, coalesce(_ends[n - 1], 0) + 1, _ends[n] - coalesce(_ends[n - 1], 0))`;
