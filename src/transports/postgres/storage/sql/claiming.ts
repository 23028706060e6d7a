import { CONTENT, eventsAfter, routine } from "./routine.ts";

export const OF_GROUP = "namespace = _namespace AND group_name = _group";
/** A claim or an ack that a crash loses only makes an event come again, so neither waits for the disk. */
export const SKIP_FLUSH = "PERFORM set_config('synchronous_commit', 'off', true);";

export function claiming(schema: string): string {
  const sizeOf = `(SELECT length(body) FROM ${schema}.events e
          WHERE e.namespace = _namespace AND e.route = _old.route AND e.position = p.position)`;
  return `
-- Makes claims, numbered from _id: with _retake, of what others gave back or let lapse; then of what is new.${routine(
    `${schema}.claim(
  _namespace text, _group text, _holder text, _id bigint, _lease interval,
  _routes integer[], _events integer, _bytes bigint, _retake boolean
) RETURNS void`,
    `
DECLARE
  _turn bigint;
  _positions bigint[];
  _taken bigint[];
  _size bigint;
  _route integer;
  _old record;
  _moved boolean := false;
BEGIN
  ${SKIP_FLUSH}
  PERFORM FROM ${schema}.queues WHERE ${OF_GROUP} FOR NO KEY UPDATE;
  SELECT turn, positions INTO _turn, _positions FROM ${schema}.cursors WHERE ${OF_GROUP} ORDER BY turn DESC LIMIT 1;
  IF NOT FOUND THEN RAISE no_data_found USING MESSAGE = 'the queue of the group is gone'; END IF;
  IF _retake THEN
    FOR _old IN
      SELECT * FROM ${schema}.claims WHERE ${OF_GROUP} AND expires_at < now() AND holder <> _holder
      ORDER BY positions[1] LIMIT _events FOR UPDATE SKIP LOCKED
    LOOP
      EXIT WHEN _events <= 0 OR _bytes <= 0;
      SELECT array_agg(position ORDER BY position), sum(size) INTO _taken, _size FROM (
        SELECT position, size, sum(size) OVER (ORDER BY position) - size AS before
        FROM unnest(_old.positions[:_events]) p (position), coalesce(${sizeOf}, 0) size
      ) sized WHERE before < _bytes;
      IF _taken = _old.positions THEN
        DELETE FROM ${schema}.claims WHERE ${OF_GROUP} AND holder = _old.holder AND id = _old.id;
      ELSE
        UPDATE ${schema}.claims SET positions = positions[cardinality(_taken) + 1:]
        WHERE ${OF_GROUP} AND holder = _old.holder AND id = _old.id;
      END IF;
      INSERT INTO ${schema}.claims VALUES (
        _namespace, _group, _holder, _id, _old.route, _taken,
        coalesce(_old.lapses, 0) + isfinite(_old.expires_at)::integer, clock_timestamp() + _lease
      );
      _id := _id + 1;
      _events := _events - cardinality(_taken);
      _bytes := _bytes - _size;
    END LOOP;
  END IF;
  FOREACH _route IN ARRAY _routes LOOP
    EXIT WHEN _events <= 0 OR _bytes <= 0;
    SELECT array_agg(position), sum(length(body)) INTO _taken, _size FROM (
      ${eventsAfter(schema, "_route", "_positions[_route + 1]", "_events")}
    ) e WHERE before < _bytes;
    CONTINUE WHEN _taken IS NULL;
    INSERT INTO ${schema}.claims VALUES (_namespace, _group, _holder, _id, _route, _taken, NULL, clock_timestamp() + _lease);
    _positions[_route + 1] := _taken[cardinality(_taken)];
    _moved := true;
    _id := _id + 1;
    _events := _events - cardinality(_taken);
    _bytes := _bytes - _size;
  END LOOP;
  IF _moved THEN
    UPDATE ${schema}.cursors SET turn = turn + 1, positions = _positions WHERE ${OF_GROUP} AND turn = _turn;
  END IF;
END`,
  )}

-- The events of the claims from _id on, tagged by claim. A claim whose events were deleted by hand is dropped.${routine(
    `${schema}.claimed(_namespace text, _group text, _holder text, _id bigint) RETURNS SETOF ${schema}.delivery`,
    `
DECLARE
  _claim record;
  _positions bigint[];
BEGIN
  FOR _claim IN SELECT * FROM ${schema}.claims WHERE ${OF_GROUP} AND holder = _holder AND id >= _id ORDER BY id LOOP
    _positions := _claim.positions;
    -- A new claim is a whole range, which is quicker to read than its positions one by one.
    RETURN QUERY SELECT _claim.id, coalesce(_claim.lapses, 0), e.route, e.position, ${CONTENT}
    FROM ${schema}.events e WHERE namespace = _namespace AND route = _claim.route
      AND position BETWEEN _positions[1] AND _positions[cardinality(_positions)]
      AND (_claim.lapses IS NULL OR position = ANY (_positions))
    ORDER BY position;
    IF NOT FOUND THEN
      DELETE FROM ${schema}.claims WHERE ${OF_GROUP} AND holder = _holder AND id = _claim.id;
    END IF;
  END LOOP;
END`,
  )}

-- Records acks: each of _ids keeps only its _unacked, an array as text. Then renews the claims that are _held, or with
-- no _lease gives back all of the holder's.${routine(
    `${schema}.settle(
  _namespace text, _group text, _holder text, _ids bigint[], _unacked text[], _held bigint[], _lease interval
) RETURNS void`,
    `
DECLARE
  _left bigint[];
BEGIN
  FOR _n IN 1 .. cardinality(_ids) LOOP
    _left := NULL;
    IF _unacked[_n] <> '{}' THEN
      -- Another instance may have taken some of them over.
      SELECT ARRAY(SELECT unnest(positions) INTERSECT SELECT unnest(_unacked[_n]::bigint[]) ORDER BY 1) INTO _left
      FROM ${schema}.claims WHERE ${OF_GROUP} AND holder = _holder AND id = _ids[_n] FOR UPDATE;
    END IF;
    IF cardinality(_left) > 0 THEN
      UPDATE ${schema}.claims SET positions = _left WHERE ${OF_GROUP} AND holder = _holder AND id = _ids[_n];
    ELSE
      DELETE FROM ${schema}.claims WHERE ${OF_GROUP} AND holder = _holder AND id = _ids[_n];
    END IF;
  END LOOP;
  IF _lease IS NULL THEN
    UPDATE ${schema}.claims SET expires_at = '-infinity' WHERE ${OF_GROUP} AND holder = _holder;
    IF FOUND THEN PERFORM pg_notify(${schema}.channel(_namespace), 'claims.' || _group); END IF;
  ELSE
    ${SKIP_FLUSH}
    UPDATE ${schema}.claims SET expires_at = now() + _lease
    WHERE ${OF_GROUP} AND holder = _holder AND id = ANY (_held) AND expires_at < now() + _lease * 0.9;
  END IF;
END`,
  )}`;
}
