import { isUtf8 } from "node:buffer";
import type { Redis } from "ioredis";
import * as kit from "../../driver.ts";
import { Link, type LinkSetup } from "./client/link.ts";
import { Counter } from "./consume/counts.ts";
import { revive, type Stream, type StreamEntry } from "./consume/entry.ts";
import { streamLog } from "./consume/log.ts";
import { streamQueue } from "./consume/queue.ts";

/**
 * An id is two 64-bit numbers, and a position has 53 bits. These fit every id whose first number is a counter or a time
 * from 2017 to 2087, with up to 4,096 entries in a millisecond.
 */
const [SEQUENCES, COUNTERS, FIRST_TIME] = [4096, 2 ** 32, 1.5e12];

function idOf(position: number): string {
  const first = Math.floor(position / SEQUENCES);
  return `${first < COUNTERS ? first : first - COUNTERS + FIRST_TIME}-${position % SEQUENCES}`;
}

function positionOf(id: string): number {
  const [first = 0, sequence = 0] = id.split("-").map(Number);
  const position = (first < COUNTERS ? first : first - FIRST_TIME + COUNTERS) * SEQUENCES + sequence;
  if (Number.isSafeInteger(position) && position >= 0 && idOf(position) === id) return position;
  const message = `An external stream has the id ${id}, which lanebus cannot follow. Have its writer leave ids to Redis, with at most ${SEQUENCES} entries in a transaction.`;
  throw new kit.LanebusError("UNSUPPORTED", message);
}

/** A counter says nothing of when its entry was added. */
const timeOf = (first = 0): number | undefined => (first < COUNTERS ? undefined : first);

function entryOf(stream: string, [rawId, list]: StreamEntry): kit.Entry {
  const id = String(rawId);
  const textOf = (value: Buffer): unknown => (isUtf8(value) ? String(value) : [value.toString("base64")]);
  const fields = Object.fromEntries(list.flatMap((value, i) => (i % 2 ? [[String(list[i - 1]), textOf(value)]] : [])));
  const [body, origin] = [JSON.stringify(fields), (): string => JSON.stringify({ stream, id })];
  return {
    route: 0,
    position: positionOf(id),
    time: timeOf(Number.parseInt(id, 10)),
    to: undefined,
    note: undefined,
    body,
    origin,
    type: (typeof fields.type === "string" && fields.type) || stream,
    external: { id: `${stream}:${id}`, metadata: {}, origin },
    get raw() {
      return revive(origin(), body);
    },
  };
}

/** Its writers send no news, so the link's second connection waits on the stream. It ends with that connection. */
async function follow(link: Link, key: string, listener: Redis): Promise<void> {
  while (listener.status === "ready") {
    if (link.watched.length === 0) {
      await kit.sleep(100, undefined, kit.afterUnref);
      continue;
    }
    const [[last = "0-0"] = []] = await listener.xrevrange(key, "+", "-", "COUNT", 1);
    link.notify([key]);
    await listener.xread("COUNT", 1, "BLOCK", 1000, "STREAMS", key, last);
  }
}

/** A stream has a link of its own, since in a cluster it may be on another node than the namespace. */
export function linkTo(setup: Omit<LinkSetup, "greet">): Link {
  const greet: LinkSetup["greet"] = async (_, listener) =>
    void follow(link, setup.key, listener).catch(() => listener.status === "ready" && listener.disconnect());
  const link = new Link({ ...setup, greet });
  return link;
}

export async function externalSource(
  link: Link,
  key: string,
  name: string,
  stateStore: kit.StateStore,
): Promise<kit.ExternalSource> {
  if (String(await link.call("type", [key])) !== "stream")
    throw kit.invalidOption(`Redis has no stream "${key}". Check the name, or have its writer create it first.`);
  const stream: Stream = {
    link,
    key,
    topic: key,
    isExternal: true,
    idOf,
    positionOf,
    entryOf: (entry) => entryOf(key, entry),
  };
  const head = async (): Promise<number> =>
    positionOf(String((await link.call<StreamEntry[]>("xrevrange", [key, "+", "-", "COUNT", 1]))[0]?.[0] ?? "0-0"));
  return {
    ...streamLog(stream),
    head,
    isWorkQueue: false,
    queue: streamQueue({ name, streams: [stream], stateStore }),
    count: (after) => new Counter().entries(stream, after),
    async first(after) {
      const found = await new Counter().first(stream, after);
      return found && { ...found, time: timeOf(found.time) };
    },
    async positionAt(time) {
      const last = await head();
      if (last === 0 || last >= COUNTERS * SEQUENCES) return new Counter().positionAt(stream, time, last);
      const message = `The ids of stream "${key}" are counters, so its entries have no time. Use "beginning" or "now" in place of a date.`;
      throw new kit.LanebusError("UNSUPPORTED", message);
    },
  };
}
