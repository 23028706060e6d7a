import { existsSync } from "node:fs";
import { setImmediate as nextTurn } from "node:timers/promises";
import {
  type Body,
  BrokerClock,
  LanebusError,
  type LogDriver,
  type OpenSettings,
  type Outgoing,
  type RouteLog,
  routeOf,
  unknownNamespace,
} from "../../driver.ts";
import type { Client } from "./client/connect.ts";
import { Database } from "./client/database.ts";
import { News, topics } from "./client/news.ts";
import { LockFile } from "./client/presence.ts";
import { deleteAll, MOST_BYTES, MOST_ROWS, type Session } from "./client/session.ts";
import { entriesAfter, entriesAt } from "./consume/entry.ts";
import { sqliteQueue } from "./consume/queue.ts";
import { deadLettersOf } from "./dead-letters.ts";
import { countsOf, lastPosition } from "./state/counts.ts";
import { pageStoreOf, stateStoreOf } from "./state/stores.ts";
import { install, TABLES } from "./storage/tables.ts";

const UPKEEP_INTERVAL = 1000;
/** The forwarder's timer does not follow a step of the clock. */
const LONGEST_DELAY_WAIT = 10_000;
const ADD_EVENT = "INSERT INTO events VALUES (NULL, @ns, ?, ?, ?, ?, ?, ?)";
const ADD_DELAYED = "INSERT INTO delayed VALUES (NULL, @ns, ?, ?, ?, ?, ?, ?)";

export async function openDriver(Client: Client, path: string, settings: OpenSettings): Promise<LogDriver> {
  if (settings.mustExist && !existsSync(path)) throw unknownNamespace(settings.namespace);
  const database = new Database(Client, path);
  const sql = database.in(settings.namespace);
  let presence: LockFile | undefined;
  try {
    await install(database, settings);
    const lock = new LockFile(Client, database.path);
    presence = lock;
    const news = await database.read(() => new News(sql, lock.folder));
    return driverOn({ database, sql, news, presence }, settings);
  } catch (error) {
    database.close();
    presence?.close();
    throw error;
  }
}

function driverOn(session: Session & { presence: LockFile }, { report }: OpenSettings): LogDriver {
  const { database, sql, news, presence } = session;
  const [clock, closing] = [new BrokerClock(), new AbortController()];
  let outage: LanebusError | undefined;
  database.onCommit = (fault) => {
    if (fault?.code === "UNAVAILABLE" && !outage) report(fault);
    outage = fault?.code === "UNAVAILABLE" ? fault : undefined;
  };
  clock.set(sql.now());
  const upkeep = async (): Promise<void> => {
    clock.set(sql.now());
    // A bus that has nothing to write would never learn that an outage is over.
    if (outage) await database.write(() => news.tell("probe"));
  };
  void clock.keep(upkeep, UPKEEP_INTERVAL, closing.signal);

  return {
    maxEventSize: 16 * 1024 * 1024,
    batching: { size: 1024, parallel: 1, atomic: true },
    stateStore: stateStoreOf(session, clock),
    pageStore: pageStoreOf(session),
    problem: () => outage?.message,
    revive: (origin, body) => ({ ...JSON.parse(origin), body }),
    append: (batch) => database.write(() => append(session, batch)),
    // Positions rise across all routes, so the last one serves for each.
    heads: (routes) => database.read(() => new Array<number>(routes).fill(lastPosition(session))),
    route: (route) => routeLog(session, route),
    queue: (group, routes) => sqliteQueue(session, group, routes),
    deadLetters: (group) => deadLettersOf(session, group),
    counts: async () => countsOf(session),
    countDelayed: (group) =>
      database.read(
        () => sql.value("SELECT count(*) FROM delayed WHERE namespace = @ns AND recipient = ?", group) ?? 0,
      ),
    dropDelayed: (group) => deleteAll(session, "delayed", "recipient = ?", group),

    async forwardDelayed({ draining }) {
      await news.until([topics.delayed], draining, async () => {
        const text = "SELECT min(time) FROM delayed WHERE namespace = @ns";
        const wait = await database.read(() => (sql.value(text) ?? Infinity) - sql.now());
        if (wait <= 0) await database.write(() => forwardDue(session));
        return Math.min(Math.max(wait, 0), LONGEST_DELAY_WAIT);
      });
    },

    async trim({ floors, olderThan }) {
      for (const [route, floor] of floors.entries()) {
        const find = (): number | undefined => lastToTrim(session, route, floor, olderThan);
        for (let last = await database.read(find); last !== undefined; last = await database.read(find)) {
          const text = "DELETE FROM events WHERE namespace = @ns AND route = ? AND position <= ?";
          await database.write(() => sql.run(text, route, last), false);
        }
      }
    },

    async deleteNamespace() {
      for (const table of TABLES) await deleteAll(session, table);
    },

    async close() {
      closing.abort();
      // A last signal to the other instances is waiting for this turn's commit.
      await nextTurn();
      news.close();
      database.close();
      presence.close();
    },
  };
}

function append({ sql, news }: Session, batch: readonly Outgoing[]): undefined[] {
  const now = sql.now();
  const changed = new Set<number | undefined>();
  for (const { partition, type, to, note, body, delay, due = now, deadline = Infinity } of batch) {
    if (now > deadline) throw new LanebusError("UNAVAILABLE", "The events were not stored before their deadline.");
    const route = routeOf(partition);
    // `now` is cut to a millisecond, and a delay must never end early.
    const time = Math.ceil(delay === undefined ? due : now + delay + 1);
    sql.run(delay === undefined ? ADD_EVENT : ADD_DELAYED, route, time, type, to, note, body);
    changed.add(delay === undefined ? route : undefined);
  }
  for (const route of changed) news.tell(route === undefined ? topics.delayed : topics.route(route));
  return new Array<undefined>(batch.length);
}

function forwardDue({ sql, news }: Session): void {
  const text = `SELECT id, route, time, type, recipient, note, body FROM delayed
    WHERE namespace = @ns AND time <= ? ORDER BY time, id LIMIT ${MOST_ROWS}`;
  const rows = sql.upTo<[id: number, route: number, ...unknown[], Body]>(MOST_BYTES, text, sql.now());
  for (const [id, ...event] of rows) {
    sql.run(ADD_EVENT, ...event);
    sql.run("DELETE FROM delayed WHERE id = ?", id);
  }
  for (const route of new Set(rows.map((row) => row[1]))) news.tell(topics.route(route));
}

/** The end of the next part that may go. It stops at the first young event, so it never scans what stays. */
function lastToTrim({ sql }: Session, route: number, floor: number, olderThan: number): number | undefined {
  const oldest = `SELECT position, time, octet_length(body) FROM events
    WHERE namespace = @ns AND route = ? AND position <= ? ORDER BY position LIMIT +?`;
  const look = (count: number) => sql.all<[number, number, number]>(oldest, route, floor, count);
  if ((look(1)[0]?.[1] ?? Infinity) >= olderThan) return undefined;
  let [last, bytes] = [undefined as number | undefined, 0];
  for (const [position, time, size] of look(MOST_ROWS)) {
    if (time >= olderThan || bytes >= MOST_BYTES) break;
    [last, bytes] = [position, bytes + size];
  }
  return last;
}

function routeLog({ database, sql, news }: Session, route: number): RouteLog {
  return {
    fetch: (positions) => database.read(() => entriesAt(sql, route, positions)),
    async open(after, stop) {
      let position = after;
      return {
        read: (limit) =>
          news.until([topics.route(route)], stop, async () => {
            const entries = await database.read(() => entriesAfter(sql, route, position, limit));
            position = entries.at(-1)?.position ?? position;
            return entries.length > 0 ? entries : Infinity;
          }),
        close: async () => {},
      };
    },
  };
}
