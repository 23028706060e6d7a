import {
  type Entry,
  type FetchLimit,
  LanebusError,
  LEASE_TIME,
  newToken,
  type Queue,
  type QueueAssignment,
  type QueueReader,
} from "../../../driver.ts";
import { topics } from "../client/news.ts";
import type { Session } from "../client/session.ts";
import { entriesAfter, entriesAt, type SqliteEntry } from "./entry.ts";

const OF_GROUP = "namespace = @ns AND group_name = ?";
/** How often a reader renews its claims, and an idle one looks for those of others that have lapsed. */
const RENEWAL_INTERVAL = LEASE_TIME / 4;
/** After a crash, about this much of the work is repeated. */
const ACK_DELAY = 50;

type ClaimRow = [id: number, route: number, reader: string | null, presence: string, expires: number, lapses: number];

/** Entries of one route that were given out together. */
interface Claim {
  readonly id: number;
  readonly lapses: number;
  readonly unacked: Set<Entry>;
}

function cursorOf({ sql }: Session, group: string): number[] | undefined {
  const text = sql.value<string>(`SELECT positions FROM queues WHERE ${OF_GROUP}`, group);
  return text === undefined ? undefined : JSON.parse(text);
}

const positionsOf = (entries: Iterable<Entry>): string => JSON.stringify(Array.from(entries, (each) => each.position));

/** A position in each route, and a claim for each batch that was given out and is not all acked. */
export function sqliteQueue(session: Session, group: string, routes: number): Queue {
  const { database, sql } = session;
  return {
    async create(after) {
      const positions = JSON.stringify(after.slice(0, routes));
      await database.write(() => sql.run("INSERT OR IGNORE INTO queues VALUES (@ns, ?, ?)", group, positions));
    },
    delete: () =>
      database.write(() => {
        for (const table of ["queues", "claims"]) sql.run(`DELETE FROM ${table} WHERE ${OF_GROUP}`, group);
      }),
    open: (assignment) =>
      database.read(() => cursorOf(session, group) && new SqliteQueueReader(session, group, routes, assignment)),
    progress: () =>
      database.read(() => {
        // The cursor comes first: whatever it has passed is then in a claim, or acked.
        const positions = cursorOf(session, group);
        if (!positions) return undefined;
        const progress = { positions, floors: [...positions], pending: 0 };
        const text = `SELECT route, min(value), count(*) FROM claims, json_each(positions) WHERE ${OF_GROUP} GROUP BY 1`;
        for (const [route, first, count] of sql.all<[number, number, number]>(text, group)) {
          progress.floors[route] = Math.min(first - 1, positions[route] ?? 0);
          progress.pending += count;
        }
        return progress;
      }),
  };
}

/** Its writes need not be durable: a power cut that undoes them only repeats some events. */
class SqliteQueueReader implements QueueReader {
  readonly #id = newToken();
  readonly #session: Session;
  readonly #group: string;
  readonly #assignment: QueueAssignment;
  readonly #routes: number[];
  readonly #claims = new Map<Entry, Claim>();
  /** Those with acks that are not written yet. */
  readonly #changed = new Set<Claim>();
  readonly #renewals = setInterval(() => this.#claims.size > 0 && this.#flush(), RENEWAL_INTERVAL).unref();
  #ackTimer: NodeJS.Timeout | undefined;

  constructor(session: Session, group: string, routes: number, assignment: QueueAssignment) {
    this.#session = session;
    this.#group = group;
    this.#assignment = assignment;
    this.#routes = Array.from({ length: routes }, (_, route) => route);
  }

  read(limit: FetchLimit): Promise<Entry[]> {
    const { database, news } = this.#session;
    const about = [topics.claims(this.#group), ...this.#routes.map(topics.route)];
    return news.until(about, this.#assignment.draining, async () => {
      if (!(await database.read(() => this.#hasWork()))) return RENEWAL_INTERVAL;
      if (this.#changed.size > 0) this.#flush();
      const claims = await database.write(() => this.#retake(limit) ?? this.#takeNew(limit), false);
      for (const claim of claims) for (const entry of claim.unacked) this.#claims.set(entry, claim);
      return claims.length > 0 ? claims.flatMap(({ unacked }) => [...unacked]) : 0;
    });
  }

  ack(entry: Entry): void {
    const claim = this.#claims.get(entry);
    if (!claim) return;
    this.#claims.delete(entry);
    claim.unacked.delete(entry);
    this.#noteChange(claim);
  }

  redeliveries(entry: Entry): number {
    return this.#claims.get(entry)?.lapses ?? 0;
  }

  async close(skips?: (entry: Entry) => boolean): Promise<void> {
    const { database, sql, news } = this.#session;
    for (const entry of this.#claims.keys()) if (skips?.(entry)) this.ack(entry);
    this.#claims.clear();
    clearInterval(this.#renewals);
    this.#flush();
    await database.write(() => {
      const text = `UPDATE claims SET reader = NULL, expires = 0, lapses = lapses + ? WHERE ${OF_GROUP} AND reader = ?`;
      const { changes } = sql.run(text, Number(this.#assignment.lost.aborted), this.#group, this.#id);
      if (changes > 0) news.tell(topics.claims(this.#group));
    }, false);
  }

  #cursor(): number[] {
    const cursor = cursorOf(this.#session, this.#group);
    if (cursor) return cursor;
    throw new LanebusError("RESOURCE_LOST", `The queue of group "${this.#group}" is gone from the file.`);
  }

  /** Looks without the write lock, so that idle readers hold up nobody. */
  #hasWork(): boolean {
    const text = "SELECT 1 FROM events WHERE namespace = @ns AND route = ? AND position > ? LIMIT 1";
    return this.#cursor().some((after, route) => this.#session.sql.value(text, route, after)) || !!this.#abandoned();
  }

  #abandoned(): ClaimRow | undefined {
    const { sql, presence } = this.#session;
    const text = `SELECT id, route, reader, presence, expires, lapses FROM claims
      WHERE ${OF_GROUP} AND reader IS NOT ? ORDER BY positions ->> 0`;
    const now = sql.now();
    return sql.all<ClaimRow>(text, this.#group, this.#id).find((row) => row[4] <= now || presence.isGone(row[3]));
  }

  /** The claim's row goes, so that a reader which wakes from a freeze can change nothing. */
  #retake({ events, bytes }: FetchLimit): Claim[] | undefined {
    const { sql } = this.#session;
    const found = this.#abandoned();
    if (!found) return undefined;
    const [id, route, reader, , , counted] = found;
    const lapses = counted + Number(reader !== null);
    const all: number[] = JSON.parse(sql.value("DELETE FROM claims WHERE id = ? RETURNING positions", id) as string);
    const wanted = all.slice(0, events);
    const entries = entriesAt(sql, route, wanted, bytes);
    const through = (entries.at(-1)?.position ?? wanted.at(-1)) as number;
    const rest = all.filter((position) => position > through);
    if (rest.length > 0) this.#insert(route, null, 0, lapses, JSON.stringify(rest));
    return entries.length > 0 ? [this.#claim(route, entries, lapses)] : [];
  }

  #takeNew(limit: FetchLimit): Claim[] {
    const { sql } = this.#session;
    const [cursor, room, claims] = [this.#cursor(), { ...limit }, [] as Claim[]];
    // The routes take turns at being first, so that a long one starves no other.
    this.#routes.push(this.#routes.shift() as number);
    for (const route of this.#routes) {
      const entries = room.events > 0 && room.bytes > 0 ? entriesAfter(sql, route, cursor[route] ?? 0, room) : [];
      if (entries.length === 0) continue;
      claims.push(this.#claim(route, entries, 0));
      cursor[route] = entries.at(-1)?.position as number;
      room.events -= entries.length;
      for (const { body } of entries) room.bytes -= body.length;
    }
    sql.run(`UPDATE queues SET positions = ? WHERE ${OF_GROUP}`, JSON.stringify(cursor), this.#group);
    return claims;
  }

  #claim(route: number, entries: readonly SqliteEntry[], lapses: number): Claim {
    const id = this.#insert(route, this.#id, this.#expiry(), lapses, positionsOf(entries));
    return { id, lapses, unacked: new Set(entries) };
  }

  #insert(route: number, reader: string | null, expires: number, lapses: number, positions: string): number {
    const { sql, presence } = this.#session;
    const values = [this.#group, route, reader, presence.id, expires, lapses, positions];
    return Number(sql.run("INSERT INTO claims VALUES (NULL, @ns, ?, ?, ?, ?, ?, ?, ?)", ...values).lastInsertRowid);
  }

  /** No sooner than the instance's own lease, whose last heartbeat may come just before the next renewal. */
  #expiry(): number {
    return this.#session.sql.now() + LEASE_TIME + RENEWAL_INTERVAL;
  }

  #noteChange(claim: Claim): void {
    this.#changed.add(claim);
    this.#ackTimer ??= setTimeout(() => this.#flush(), ACK_DELAY).unref();
  }

  /** Writes the acks, and renews the claims. */
  #flush(): void {
    const { database, sql } = this.#session;
    const changed = [...this.#changed];
    this.#changed.clear();
    clearTimeout(this.#ackTimer);
    this.#ackTimer = undefined;
    const written = database.write(() => {
      for (const { id, unacked } of changed) {
        if (unacked.size === 0) sql.run("DELETE FROM claims WHERE id = ?", id);
        else sql.run("UPDATE claims SET positions = ? WHERE id = ?", positionsOf(unacked), id);
      }
      sql.run(`UPDATE claims SET expires = ? WHERE ${OF_GROUP} AND reader = ?`, this.#expiry(), this.#group, this.#id);
    }, false);
    written.catch(() => {
      if (database.handle.open) for (const claim of changed) this.#noteChange(claim);
    });
  }
}
