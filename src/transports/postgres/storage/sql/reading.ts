import { CONTENT, eventsAfter, routine } from "./routine.ts";

export function reading(schema: string): string {
  return `
-- Serves several readers at once. A delivery's tag is the number of the one that it is for.${routine(
    `${schema}.read(
  _namespace text, _routes integer[], _afters bigint[], _events integer[], _bytes integer[]
) RETURNS SETOF ${schema}.delivery`,
    `
BEGIN
  FOR _n IN 1 .. cardinality(_routes) LOOP
    RETURN QUERY SELECT _n::bigint, 0, e.route, e.position, ${CONTENT} FROM (
      ${eventsAfter(schema, "_routes[_n]", "_afters[_n]", "_events[_n]")}
    ) e WHERE before < _bytes[_n];
  END LOOP;
END`,
  )}

-- The state of all that a notification could announce, for a client that may have missed one, and the time.${routine(
    `${schema}.pulse(_namespace text, _routes integer[]) RETURNS TABLE (topic text, state text)`,
    `
BEGIN
  RETURN QUERY
  SELECT 'clock', (date_part('epoch', clock_timestamp()) * 1e6)::bigint::text
  UNION ALL SELECT route::text, head::text FROM ${schema}.heads(_namespace, _routes)
  UNION ALL SELECT 'delayed', min(due_at)::text FROM ${schema}.delayed WHERE namespace = _namespace
  UNION ALL SELECT 'claims.' || group_name, now()::text FROM ${schema}.claims
    WHERE namespace = _namespace AND expires_at < now() GROUP BY group_name;
END`,
  )}

-- Gives each record's new revision, or null if it was not at the expected one. Callers sort the keys, against deadlock.${routine(
    `${schema}.put(_namespace text, _keys text[], _values text[], _revisions bigint[]) RETURNS SETOF bigint`,
    `
DECLARE
  _revision bigint;
BEGIN
  FOR _n IN 1 .. cardinality(_keys) LOOP
    IF _revisions[_n] = 0 THEN
      INSERT INTO ${schema}.ledger (namespace, key, value) VALUES (_namespace, _keys[_n], _values[_n])
      ON CONFLICT DO NOTHING RETURNING revision INTO _revision;
    ELSE
      UPDATE ${schema}.ledger SET value = _values[_n], revision = DEFAULT
      WHERE namespace = _namespace AND key = _keys[_n] AND revision = _revisions[_n] RETURNING revision INTO _revision;
    END IF;
    RETURN NEXT _revision;
  END LOOP;
END`,
  )}`;
}
