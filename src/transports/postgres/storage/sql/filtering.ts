import { OF_GROUP, SKIP_FLUSH } from "./claiming.ts";
import { CONTENT, routine } from "./routine.ts";

const IS_HEARD = "coalesce(recipient = _group, type = ANY (_exact) OR type ^@ ANY (_starts))";

export function filtering(schema: string): string {
  const ahead = `FROM ${schema}.events WHERE namespace = _namespace AND route = _routes[_n] AND position > _afters[_n]
        ORDER BY position LIMIT _span`;
  const unclaimed = `FROM ${schema}.events WHERE namespace = _namespace AND route = _route
        AND position > _positions[_route + 1] AND position <= _head ORDER BY position LIMIT _span`;
  return `
-- As read, but a reader with a group gets only what is sent to that, or has one of its _types or _prefixes, which spaces
-- divide. It looks at no more than _span events. If it could take more, a last row with no type has the position that it
-- got to, and as its lapses how many it looked at. The function is stable so that both queries see the same events.${routine(
    `${schema}.read_heard(
  _namespace text, _routes integer[], _afters bigint[], _events integer[], _bytes integer[],
  _groups text[], _types text[], _prefixes text[], _span integer
) RETURNS SETOF ${schema}.delivery STABLE`,
    `
DECLARE
  _group text;
  _exact text[];
  _starts text[];
  _given integer;
BEGIN
  FOR _n IN 1 .. cardinality(_routes) LOOP
    _group := _groups[_n];
    _exact := string_to_array(_types[_n], ' ');
    _starts := string_to_array(_prefixes[_n], ' ');
    RETURN QUERY SELECT _n::bigint, 0, e.route, e.position, ${CONTENT} FROM (
      SELECT *, sum(length(body)) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING) - length(body) AS before FROM (
        SELECT * ${ahead}
      ) ahead
      WHERE _group IS NULL OR ${IS_HEARD}
      ORDER BY position LIMIT _events[_n]
    ) e WHERE before < _bytes[_n];
    GET DIAGNOSTICS _given = ROW_COUNT;
    CONTINUE WHEN _given = _events[_n];
    RETURN QUERY SELECT _n::bigint, count(*)::integer, _routes[_n], max(position),
      NULL::text, NULL::text, NULL::text, NULL::double precision, NULL::text
    FROM (
      SELECT position ${ahead}
    ) ahead HAVING count(*) > 0;
  END LOOP;
END`,
  )}

-- As claim, of what is new, but it passes over what read_heard would leave out. It does so only while the group's record,
-- _key, is at _revision. Tells whether a route has more than the _span events that it looked at.${routine(
    `${schema}.claim_heard(
  _namespace text, _group text, _holder text, _id bigint, _lease interval, _routes integer[], _events integer,
  _bytes bigint, _types text, _prefixes text, _key text, _revision bigint, _span integer
) RETURNS boolean`,
    `
DECLARE
  _exact text[] := string_to_array(_types, ' ');
  _starts text[] := string_to_array(_prefixes, ' ');
  _turn bigint;
  _positions bigint[];
  _taken bigint[];
  _size bigint;
  _route integer;
  _head bigint;
  _end bigint;
  _passed bigint;
  _moved boolean := false;
  _more boolean := false;
BEGIN
  ${SKIP_FLUSH}
  PERFORM FROM ${schema}.queues WHERE ${OF_GROUP} FOR NO KEY UPDATE;
  SELECT turn, positions INTO _turn, _positions FROM ${schema}.cursors WHERE ${OF_GROUP} ORDER BY turn DESC LIMIT 1;
  IF NOT FOUND THEN RAISE no_data_found USING MESSAGE = 'the queue of the group is gone'; END IF;
  FOREACH _route IN ARRAY _routes LOOP
    EXIT WHEN _events <= 0 OR _bytes <= 0;
    SELECT position INTO _head FROM ${schema}.events
    WHERE namespace = _namespace AND route = _route AND position > _positions[_route + 1] ORDER BY position DESC LIMIT 1;
    CONTINUE WHEN NOT FOUND;
    -- After the head, so that no event up to it can have come under newer bindings.
    PERFORM FROM ${schema}.ledger WHERE namespace = _namespace AND key = _key AND revision = _revision;
    IF NOT FOUND THEN _starts := ARRAY['']; END IF;
    -- First, since retention may delete rows between the two, and a later look would reach further.
    SELECT coalesce(max(position), _head) INTO _end FROM (SELECT position ${unclaimed}) ahead;
    SELECT array_agg(position), sum(size) INTO _taken, _size FROM (
      SELECT position, length(body) AS size,
        sum(length(body)) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING) - length(body) AS before
      FROM (SELECT * ${unclaimed}) ahead
      WHERE position <= _end AND (${IS_HEARD}) ORDER BY position LIMIT _events
    ) e WHERE before < _bytes;
    _passed := _taken[cardinality(_taken)];
    IF _taken IS NOT NULL THEN
      -- Null lapses have claimed read the whole range, which is quicker, but only right if none of it was left out.
      INSERT INTO ${schema}.claims VALUES (_namespace, _group, _holder, _id, _route, _taken, (
        SELECT 0 FROM ${schema}.events WHERE namespace = _namespace AND route = _route
          AND position BETWEEN _taken[1] AND _passed OFFSET cardinality(_taken) LIMIT 1
      ), clock_timestamp() + _lease);
      _id := _id + 1;
      _events := _events - cardinality(_taken);
      _bytes := _bytes - _size;
    END IF;
    IF _events > 0 AND _bytes > 0 THEN _passed := _end; END IF;
    _positions[_route + 1] := coalesce(_passed, _head);
    _moved := true;
    _more := _more OR _positions[_route + 1] < _head;
  END LOOP;
  IF _moved THEN
    UPDATE ${schema}.cursors SET turn = turn + 1, positions = _positions WHERE ${OF_GROUP} AND turn = _turn;
  END IF;
  RETURN _more;
END`,
  )}`;
}
