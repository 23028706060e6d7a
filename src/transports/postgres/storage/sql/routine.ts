/**
 * The hot queries are functions because a function keeps its plans, as a named statement would, and works behind a
 * pooler. A plan made while a table was empty must not scan it once it is large, hence the settings.
 */
export function routine(signature: string, body: string): string {
  return `
CREATE FUNCTION ${signature}
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET work_mem = '32MB' SET lock_timeout = '3s' AS $$
${body.trim()}
$$;`;
}

/** The columns of a `delivery` that follow its position, from the event `e`. */
export const CONTENT = "e.type, e.recipient, e.note, date_part('epoch', e.due_at), encode(e.body, 'hex')";

/** The first events of a route past a position. `before` is the size of those ahead of each. */
export function eventsAfter(schema: string, route: string, position: string, limit: string): string {
  return `SELECT *, sum(length(body)) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING) - length(body) AS before
      FROM ${schema}.events WHERE namespace = _namespace AND route = ${route} AND position > ${position}
      ORDER BY position LIMIT ${limit}`;
}
