import type { FetchLimit } from "../../../../port/transport.ts";
import { Condition, ignore } from "../../../../support/async.ts";
import { Fifo } from "../../../../support/fifo.ts";
import type { NatsEntry } from "../entry.ts";
import type { Merge } from "./merge.ts";

/** The most that waits for its routes to read it. */
const MOST_HELD: FetchLimit = { events: 4096, bytes: 4 * 1024 * 1024 };

/** One route's part of a sweep. */
export interface SweptRoute {
  /** As in `Reader`. */
  readonly passed: number;
  /** As in `Reader`, but it never rejects. Undefined once the route must go on by itself, from `passed`. */
  read(limit: FetchLimit, stop: AbortSignal): Promise<NatsEntry[] | undefined>;
  leave(): void;
}

interface Share {
  readonly entries: Fifo<NatsEntry>;
  bytes: number;
  /** All of the route up to here is in `entries`, or has been. */
  filledTo: number;
}

/**
 * Reads a backlog once for several routes. It goes as fast as the quickest of them asks, and drops one that falls too
 * far behind, so no route waits for the handlers of another.
 */
export class Sweep {
  readonly #merge: Pick<Merge, "read" | "isDone" | "close">;
  readonly #shares = new Map<number, Share>();
  readonly #changed = new Condition();
  #isReading = false;
  #isOver = false;

  constructor(merge: Pick<Merge, "read" | "isDone" | "close">) {
    this.#merge = merge;
  }

  /** Every route joins before the first reads. */
  join(route: number, after: number): SweptRoute {
    const share: Share = { entries: new Fifo(), bytes: 0, filledTo: after };
    this.#shares.set(route, share);
    const swept = {
      passed: after,
      read: async (limit: FetchLimit, stop: AbortSignal) => {
        stop.addEventListener("abort", this.#changed.notify);
        while (this.#shares.has(route) && share.filledTo === swept.passed && !this.#isOver && !stop.aborted) {
          if (!this.#isReading) void this.#readOn();
          await this.#changed.wait();
        }
        stop.removeEventListener("abort", this.#changed.notify);
        if (stop.aborted) return [];
        if (!this.#shares.has(route) || share.filledTo === swept.passed) return undefined;
        const entries = take(share, limit);
        swept.passed = share.entries.length > 0 ? (entries.at(-1)?.position ?? swept.passed) : share.filledTo;
        return entries;
      },
      leave: () => this.#drop(route),
    };
    return swept;
  }

  async #readOn(): Promise<void> {
    this.#isReading = true;
    try {
      this.#makeRoom();
      const { entries, passed } = await this.#merge.read();
      for (const entry of entries) {
        const share = this.#shares.get(entry.route);
        if (!share || entry.position <= share.filledTo) continue;
        share.entries.push(entry);
        share.bytes += entry.body.length;
        share.filledTo = entry.position;
      }
      for (const share of this.#shares.values()) share.filledTo = Math.max(share.filledTo, passed);
      if (this.#merge.isDone) this.#end();
    } catch {
      // If the fault lasts, the routes' own readers meet it, and report it.
      this.#end();
    }
    this.#isReading = false;
    this.#changed.notify();
  }

  #makeRoom(): void {
    const load = ({ entries, bytes }: Share): number =>
      Math.max(entries.length / MOST_HELD.events, bytes / MOST_HELD.bytes);
    let held = 0;
    for (const [route, share] of [...this.#shares].sort(([, a], [, b]) => load(a) - load(b))) {
      held += load(share);
      if (held > 1) this.#drop(route);
    }
  }

  #drop(route: number): void {
    this.#shares.get(route)?.entries.takeAll();
    this.#shares.delete(route);
    if (this.#shares.size === 0) this.#end();
  }

  #end(): void {
    if (!this.#isOver) this.#merge.close().catch(ignore);
    this.#isOver = true;
  }
}

function take(share: Share, limit: FetchLimit): NatsEntry[] {
  const entries: NatsEntry[] = [];
  const leastLeft = share.bytes - limit.bytes;
  while (share.entries.length > 0 && entries.length < limit.events && share.bytes > leastLeft) {
    const entry = share.entries.shift() as NatsEntry;
    share.bytes -= entry.body.length;
    entries.push(entry);
  }
  return entries;
}
