import * as kit from "../../../driver.ts";
import type { Link } from "../client/link.ts";
import type { Stream, StreamEntry } from "./entry.ts";
import { MAX_READ_BYTES } from "./log.ts";
import { CLAIM, CREATE, DELETE, PROGRESS, SETTLE } from "./queue-scripts.ts";

/** After a crash, about this much of the work is repeated. */
const ACK_DELAY = 50;

interface QueueSetup {
  readonly name: string;
  /** By route. They are on one server. */
  readonly streams: readonly Stream[];
  /** The namespace's, though the streams may be elsewhere. */
  readonly stateStore: kit.StateStore;
}

/** A consumer group of the same name on each stream. A pending entry's idle time is its lease. */
export function streamQueue(setup: QueueSetup): kit.Queue {
  const { name, streams } = setup;
  const [{ link }, keys] = [streams[0] as Stream, streams.map(({ key }) => key)];
  const progress = async (): Promise<kit.QueueProgress | undefined> => {
    const found = await link.run<[Buffer, number, Buffer | null][] | null>(PROGRESS, keys, [name]);
    const at = (id: Buffer): number => (streams[0] as Stream).positionOf(String(id));
    if (!found) return undefined;
    const floors = found.map(([last, , first]) => (first ? at(first) - 1 : at(last)));
    return {
      floors,
      positions: found.map(([last]) => at(last)),
      pending: found.reduce((sum, [, count]) => sum + count, 0),
    };
  };
  return {
    progress,
    create: (after) => link.run(CREATE, keys, [name, ...streams.map(({ idOf }, route) => idOf(after[route] ?? 0))]),
    delete: () => link.run(DELETE, keys, [name]),
    open: async (assignment) => (await progress()) && queueReader(setup, link, assignment),
  };
}

function queueReader(
  { name, streams, stateStore }: QueueSetup,
  link: Link,
  { draining, lost }: kit.QueueAssignment,
): kit.QueueReader {
  const [me, closed, returns] = [kit.newToken(), new AbortController(), `returns.${name}`];
  const waiter = new kit.TopicWaiter(
    link,
    streams.map(({ topic }) => topic),
    draining,
  );
  const lapses = new Map<kit.Entry, number>();
  const turns = [...streams];
  const eras = (): number => link.era + (stateStore.era ?? 0);
  const firstEras = eras();
  let acks: kit.Entry[] = [];
  let cancelFlush: (() => void) | undefined;
  let retake = true;

  async function settle(rest: "keep" | "renew" | "return" | "abandon"): Promise<void> {
    // After a failover, the dead letter or retry that an ack rests on may be gone.
    const sent = eras() === firstEras ? acks : [];
    cancelFlush?.();
    [acks, cancelFlush] = [[], undefined];
    const ids = streams.map(({ idOf }, route) =>
      JSON.stringify(sent.filter((entry) => entry.route === route).map(({ position }) => idOf(position))),
    );
    await link
      .run(
        SETTLE,
        streams.map(({ key }) => key),
        [name, me, rest, ...ids],
      )
      .catch((error) => {
        acks = sent.concat(acks);
        throw error;
      });
  }
  const lookForLapsed = (): void => {
    retake = true;
    waiter.wake();
  };
  const unlisten = stateStore.listen?.(returns, lookForLapsed);
  void kit.every(kit.LEASE_TIME / 4, closed.signal, async () => {
    if (lapses.size + acks.length > 0) await settle("renew").catch(kit.ignore);
    lookForLapsed();
  });

  return {
    async read({ events, bytes }) {
      while (await waiter.next()) {
        if (eras() !== firstEras) throw kit.unavailable("Redis has restarted or failed over");
        // The routes take turns at being first, so that a long one starves no other.
        turns.push(turns.shift() as Stream);
        const [keys, retakes] = [turns.map(({ key }) => key), retake];
        retake = false;
        const args = [name, me, events, Math.min(bytes, MAX_READ_BYTES), String(retakes)];
        const [found, isFull] = await link.run<[[...StreamEntry, number, number][], number]>(CLAIM, keys, args);
        if (isFull) waiter.wake();
        retake ||= retakes && isFull === 1 && found.length > 0;
        const entries = found.map(([id, fields, turn, count]) => {
          const entry = (turns[turn] as Stream).entryOf([id, fields]);
          lapses.set(entry, count);
          return entry;
        });
        if (entries.length > 0) return entries;
      }
      return [];
    },
    ack(entry) {
      // An entry from an earlier reader has gone back to the queue.
      if (!lapses.delete(entry)) return;
      acks.push(entry);
      cancelFlush ??= kit.afterUnref(ACK_DELAY, () => void settle("keep").catch(kit.ignore));
    },
    redeliveries: (entry) => lapses.get(entry) ?? 0,
    async close(skips) {
      closed.abort();
      waiter.close();
      unlisten?.();
      acks.push(...[...lapses.keys()].filter((entry) => skips?.(entry)));
      lapses.clear();
      await settle(lost.aborted ? "abandon" : "return");
      stateStore.signal?.(returns);
    },
  };
}
