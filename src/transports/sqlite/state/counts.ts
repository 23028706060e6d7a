import { setImmediate as nextTurn } from "node:timers/promises";
import { type Counts, type EntryFilter, ignore } from "../../../driver.ts";
import { MOST_ROWS, type Session } from "../client/session.ts";

type Tally = [type: string, to: string | null, count: number, first: number, last: number, firstSince: number | null];

const TALLY = `SELECT type, recipient, count(*), min(position), max(position), min(position) FILTER (WHERE time >= ?)
  FROM (
    SELECT position, time, type, recipient FROM events WHERE namespace = @ns AND route = ? AND position > ?
    ORDER BY position LIMIT ${MOST_ROWS}
  ) GROUP BY type, recipient`;

const matching = (tallies: Tally[], matches: EntryFilter): Tally[] =>
  tallies.filter(([type, to]) => matches(type, to ?? undefined));

export function lastPosition({ sql }: Session): number {
  return sql.value("SELECT seq FROM sqlite_sequence WHERE name = 'events'") ?? 0;
}

export function countsOf(session: Session): Counts {
  const { database, sql } = session;
  const head = database.read(() => lastPosition(session));
  const parts = new Map<string, Promise<Tally[]>>();
  let latest: Promise<unknown> = head.catch(ignore);

  /** A part at a time, and one part to a turn of the event loop, however many groups and routes are being counted. */
  async function* walk(route: number, after: number, since = 0): AsyncGenerator<Tally[]> {
    for (let position = after; position < (await head); ) {
      const values = [since, route, position];
      const read = async (): Promise<Tally[]> => {
        await nextTurn();
        return database.read(() => sql.all<Tally>(TALLY, ...values));
      };
      const part = parts.get(String(values)) ?? latest.then(read);
      if (!parts.has(String(values))) latest = part;
      parts.set(String(values), part);
      const tallies = await part;
      if (tallies.length === 0) return;
      yield tallies;
      position = Math.max(...tallies.map((tally) => tally[4]));
    }
  }

  return {
    async entries(route, after, matches) {
      let count = 0;
      for await (const tallies of walk(route, after)) for (const tally of matching(tallies, matches)) count += tally[2];
      return count;
    },
    async first(route, after, matches) {
      for await (const tallies of walk(route, after)) {
        const position = Math.min(...matching(tallies, matches).map((tally) => tally[3]));
        const time = await database.read(() => sql.value("SELECT time FROM events WHERE position = ?", position));
        if (time !== undefined) return { position, time };
      }
      return undefined;
    },
    async positionAt(route, time) {
      for await (const tallies of walk(route, 0, time)) {
        const position = Math.min(...tallies.map((tally) => tally[5] ?? Infinity));
        if (position !== Infinity) return position - 1;
      }
      return head;
    },
    dead: (group) =>
      database.read(
        () => sql.value("SELECT count(*) FROM dead_letters WHERE namespace = @ns AND group_name = ?", group) ?? 0,
      ),
  };
}
