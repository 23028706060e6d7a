// A driver with only the required methods. Its "broker" is a few arrays and maps, which it polls.
import {
  type DeadLetterTable,
  type Entry,
  LEASE_TIME,
  type LogDriver,
  lastNumber,
  logTransport,
  type PageStore,
  type RouteLog,
  routeOf,
  type StateStore,
  type StoredLetter,
  type StoredRecord,
  sleep,
  type Transport,
  unknownNamespace,
} from "lanebus/driver";

const POLL_INTERVAL = 20;

/** Buses that share the returned value are instances on one broker. */
export function arrays(): Transport {
  const namespaces = new Map<string, LogDriver>();
  return logTransport("arrays", ({ namespace, mustExist }) => {
    if (mustExist && !namespaces.has(namespace)) throw unknownNamespace(namespace);
    return getOrAdd(namespaces, namespace, () => arrayDriver(() => namespaces.delete(namespace)));
  });
}

export function arrayDriver(forget?: () => void): LogDriver {
  const routes = new Map<number, Route>();
  const tables = new Map<string, DeadLetterTable>();
  const routeAt = (route: number) => getOrAdd(routes, route, () => ({ head: 0, entries: [] }));
  return {
    maxEventSize: 1024 * 1024,
    batching: { size: 256, parallel: 1, atomic: true },
    stateStore: stateStore(),
    pageStore: pageStore(),
    problem: () => undefined,
    close: async () => {},
    async append(batch) {
      for (const { partition, type, to, note, body, due = Date.now() } of batch) {
        const route = routeOf(partition);
        const position = ++routeAt(route).head;
        routeAt(route).entries.push({ route, position, type, to, note, body, time: due, raw: body });
      }
      return batch.map(() => undefined);
    },
    heads: async (count) => Array.from({ length: count }, (_, route) => routeAt(route).head),
    route: (route) => routeLog(routeAt(route)),
    async trim({ floors, olderThan }) {
      for (const [route, floor] of floors.entries()) {
        const { entries } = routeAt(route);
        const firstKept = entries.findIndex(({ position, time = 0 }) => position > floor || time >= olderThan);
        entries.splice(0, firstKept < 0 ? entries.length : firstKept);
      }
    },
    deadLetters: (group) => getOrAdd(tables, group, deadLetterTable),
    deleteNamespace: async () => forget?.(),
  };
}

interface Route {
  head: number;
  readonly entries: Entry[];
}

function routeLog({ entries }: Route): RouteLog {
  return {
    fetch: async (positions) => entries.filter(({ position }) => positions.includes(position)),
    async open(after, stop) {
      let last = after;
      return {
        async read({ events, bytes }) {
          while (!stop.aborted && (entries.at(-1)?.position ?? 0) <= last) await sleep(POLL_INTERVAL, stop);
          const page: Entry[] = [];
          let size = 0;
          for (const entry of entries) {
            if (entry.position <= last) continue;
            last = entry.position;
            size += entry.body.length;
            if (page.push(entry) >= events || size >= bytes) break;
          }
          return page;
        },
        close: async () => {},
      };
    },
  };
}

function stateStore(): StateStore {
  const records = new Map<string, StoredRecord>();
  let revision = 0;
  return {
    leaseTime: LEASE_TIME,
    now: () => Date.now(),
    get: async (key) => records.get(key),
    async put(key, value, expected) {
      if (records.get(key)?.revision !== expected?.revision) return undefined;
      records.set(key, { value, revision: ++revision });
      return revision;
    },
    remove: async (key) => void records.delete(key),
  };
}

function deadLetterTable(): DeadLetterTable {
  const letters = new Map<string, StoredLetter>();
  let added = 0;
  return {
    async add(body, note) {
      const id = String(++added);
      letters.set(id, { id, body, note });
    },
    scan({ ids, after = "0", asOf = String(added) }) {
      const [from, to] = [Number(after), Number(lastNumber(asOf))];
      return [...letters.values()].filter(({ id }) => +id > from && +id <= to && (!ids || ids.includes(id)));
    },
    remove: async (taken) => taken.filter(({ id }) => letters.delete(id)).length,
    snapshot: async () => ({ count: letters.size, asOf: String(added) }),
  };
}

function getOrAdd<Key, Value>(map: Map<Key, Value>, key: Key, create: () => Value): Value {
  if (!map.has(key)) map.set(key, create());
  return map.get(key) as Value;
}

function pageStore(): PageStore {
  const texts = new Map<string, string>();
  const removePages = async (names: readonly string[]): Promise<void> => {
    for (const name of names) texts.delete(name);
  };
  return {
    pageSize: 64 * 1024,
    async putPages(pages) {
      for (const { name, text } of pages) texts.set(name, text);
    },
    getPage: async (name) => texts.get(name),
    removePages,
    clearPages: (prefix) => removePages([...texts.keys()].filter((name) => name.startsWith(`${prefix}.`))),
  };
}
