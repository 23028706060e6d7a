import { setMaxListeners } from "node:events";
import type { LanebusError } from "../../errors.ts";
import { matcherOf } from "../../event/patterns.ts";
import type { Entry, LogDriver, Positions } from "../../port/driver.ts";
import type { FetchLimit, Tap } from "../../port/transport.ts";
import { Condition } from "../../support/async.ts";
import { FaultSet } from "../faults.ts";
import { Reopening } from "../reopening.ts";

/** Shared among the routes. */
const WINDOW: FetchLimit = { events: 4096, bytes: 4 * 1024 * 1024 };

/** Reads every route from its head, and stores nothing. A route is read again only once its last entries are taken. */
export function tapLog(
  driver: LogDriver,
  heads: Positions,
  pattern: string,
  report: (error: LanebusError) => void,
): Tap {
  const stop = new AbortController();
  const { signal } = stop;
  setMaxListeners(0, signal);
  const [arrived, taken] = [new Condition(), new Condition()];
  const faults = new FaultSet(report);
  const limit = { events: Math.ceil(WINDOW.events / heads.length), bytes: Math.ceil(WINDOW.bytes / heads.length) };
  const matches = matcherOf([pattern]);
  const buffer: Entry[] = [];
  const following = heads.map(async (head, route) => {
    let position = head;
    const readers = new Reopening(() => driver.route(route).open(position, signal), signal, faults);
    while (!signal.aborted) {
      const entries = (await readers.use((reader) => reader.read(limit))) ?? [];
      position = entries.at(-1)?.position ?? position;
      const wanted = entries.filter(({ type, to }) => to === undefined && matches(type));
      if (wanted.length === 0 || signal.aborted) continue;
      buffer.push(...wanted);
      arrived.notify();
      await taken.wait();
    }
    await readers.close();
  });
  return {
    async read() {
      while (buffer.length === 0 && !signal.aborted) await arrived.wait();
      taken.notify();
      return signal.aborted ? undefined : buffer.splice(0);
    },
    async close() {
      stop.abort();
      arrived.notify();
      taken.notify();
      await Promise.all(following);
    },
  };
}
