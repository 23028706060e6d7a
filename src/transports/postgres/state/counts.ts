import type { Counts } from "../../../port/driver.ts";
import { Mutex } from "../../../support/async.ts";
import type { Database } from "../client/database.ts";

/** Counting a backlog reads all of it. */
export const COUNT_TIMEOUT = 60_000;

type Tally = [type: string, recipient: string | null, count: string, first: string];
type Found = [position: string, type: string, recipient: string | null, time: string];

export async function countsBy(database: Database, table: string, column: string): Promise<Map<string, number>> {
  const text = `SELECT ${column}, count(*) FROM ${database.schema}.${table}
    WHERE namespace = $1 AND ${column} IS NOT NULL GROUP BY ${column}`;
  const rows = await database.query<[string, string]>(text, [], COUNT_TIMEOUT);
  return new Map(rows.map(([group, count]) => [group, Number(count)]));
}

export function countsOf(database: Database): Counts {
  const { schema } = database;
  // One count at a time leaves the other connections to events.
  const mutex = new Mutex();
  const answers = new Map<string, Promise<(Tally | Found)[]>>();
  /** Groups that stand at the same place share the answer. */
  const ask = <Row extends Tally | Found>(text: string, route: number, after: number): Promise<Row[]> => {
    const key = `${route} ${after} ${text}`;
    const rows = answers.get(key) ?? mutex.run(() => database.query<Row>(text, [route, after], COUNT_TIMEOUT));
    answers.set(key, rows);
    return rows as Promise<Row[]>;
  };
  const tally = (route: number, after: number): Promise<Tally[]> => {
    const text = `SELECT type, recipient, count(*), min(position) FROM ${schema}.events
      WHERE namespace = $1 AND route = $2 AND position > $3 GROUP BY type, recipient`;
    return ask<Tally>(text, route, after);
  };
  let dead: Promise<Map<string, number>> | undefined;
  return {
    entries: async (route, after, matches) =>
      (await tally(route, after)).reduce((sum, [type, to, n]) => sum + (matches(type, to ?? undefined) ? +n : 0), 0),
    async first(route, after, matches) {
      // The very next event is the one as a rule, which spares a second count of the backlog.
      const text = `SELECT position, type, recipient, date_part('epoch', due_at) * 1000 FROM ${schema}.events
        WHERE namespace = $1 AND route = $2 AND position > $3 ORDER BY position LIMIT 1`;
      const next = async (position: number): Promise<Found | undefined> => (await ask<Found>(text, route, position))[0];
      let found = await next(after);
      if (found && !matches(found[1], found[2] ?? undefined)) {
        const matched = (await tally(route, after)).filter(([type, to]) => matches(type, to ?? undefined));
        const position = matched.reduce((least, [, , , first]) => Math.min(least, Number(first)), Infinity);
        found = position === Infinity ? undefined : await next(position - 1);
      }
      return found && { position: Number(found[0]), time: Number(found[3]) };
    },
    async positionAt(route, time) {
      const text = `SELECT coalesce(min(position) FILTER (WHERE due_at >= to_timestamp($3::float8 / 1000)) - 1, max(position), 0)
        FROM ${schema}.events WHERE namespace = $1 AND route = $2`;
      return Number((await mutex.run(() => database.query(text, [route, time], COUNT_TIMEOUT)))[0]?.[0]);
    },
    async dead(group) {
      dead ??= mutex.run(() => countsBy(database, "dead_letters", "group_name"));
      return (await dead).get(group) ?? 0;
    },
  };
}
