import { checkPattern } from "../event/names.ts";
import { matcherOf } from "../event/patterns.ts";
import type { Bus, BusEvent } from "../index.ts";
import { ignore, onAbort } from "../support/async.ts";
import { sleep } from "../support/time.ts";
import { presentEvent } from "./present.ts";
import type { TailBatch } from "./protocol.ts";
import { answerWithin } from "./shared-reads.ts";

const BATCH_TIME = 250;
const BATCH_SIZE = 50;
const DATA_LENGTH = 4000;
const OPEN_TIME = 10_000;
/** An empty batch keeps proxies from closing a quiet tail, and finds a reader that has vanished. */
const HEARTBEAT_TIME = 10_000;

/** One tab's share. It keeps the newest events only, so a slow reader holds up nobody. */
class Watcher {
  readonly closed = new AbortController();
  hadGap = false;
  readonly #matches: (type: string) => boolean;
  #events: BusEvent[] = [];
  #skipped = 0;

  constructor(pattern: string) {
    this.#matches = matcherOf([pattern]);
  }

  offer(event: BusEvent): void {
    if (!this.#matches(event.type) || this.#events.push(event) <= BATCH_SIZE) return;
    this.#events.shift();
    this.#skipped++;
  }

  async *lines(): AsyncGenerator<Uint8Array> {
    const { signal } = this.closed;
    for (let quiet = HEARTBEAT_TIME; !signal.aborted; quiet += BATCH_TIME) {
      if (this.#events.length > 0 || this.hadGap || quiet >= HEARTBEAT_TIME) {
        quiet = 0;
        yield Buffer.from(`${JSON.stringify(this.#takeBatch())}\n`);
      }
      await sleep(BATCH_TIME, signal);
    }
  }

  #takeBatch(): TailBatch {
    const events = this.#events.map((event) => presentEvent(event, DATA_LENGTH));
    const batch = { events, skipped: this.#skipped, gap: this.hadGap };
    this.#events = [];
    this.#skipped = 0;
    this.hadGap = false;
    return batch;
  }
}

interface Feed {
  readonly watchers: Set<Watcher>;
  readonly stop: AbortController;
  readonly opened: Promise<unknown>;
}

/** One tail on the broker for any number of tabs, open only while there is one. */
export class SharedTail {
  readonly #bus: Bus;
  #feed: Feed | undefined;

  constructor(bus: Bus) {
    this.#bus = bus;
  }

  /** Lines of JSON, until `signal` aborts or the stream is cancelled: servers do one or the other. */
  async watch(pattern: string, signal: AbortSignal): Promise<ReadableStream<Uint8Array>> {
    checkPattern(pattern);
    const watcher = new Watcher(pattern);
    const leave = (): void => watcher.closed.abort();
    const feed = this.#join(watcher);
    onAbort(signal, leave);
    try {
      await answerWithin(OPEN_TIME, feed.opened);
    } catch (error) {
      leave();
      throw error;
    }
    const lines = watcher.lines();
    let cancelled = false;
    return new ReadableStream({
      async pull(controller) {
        const { done, value } = await lines.next();
        if (cancelled) return;
        if (done) controller.close();
        else controller.enqueue(value);
      },
      cancel() {
        cancelled = true;
        leave();
      },
    });
  }

  #join(watcher: Watcher): Feed {
    this.#feed ??= this.#open();
    const feed = this.#feed;
    feed.watchers.add(watcher);
    onAbort(watcher.closed.signal, () => {
      feed.watchers.delete(watcher);
      if (feed.watchers.size > 0) return;
      feed.stop.abort();
      if (this.#feed === feed) this.#feed = undefined;
    });
    return feed;
  }

  #open(): Feed {
    const watchers = new Set<Watcher>();
    const stop = new AbortController();
    const onGap = (): void => {
      for (const watcher of watchers) watcher.hadGap = true;
    };
    const opened = this.#bus.tail("*", { signal: stop.signal, onGap });
    const share = async (): Promise<void> => {
      for await (const event of await opened) for (const watcher of watchers) watcher.offer(event);
    };
    // A page whose tail ends asks again, and is then told what is wrong.
    void share()
      .catch(ignore)
      .then(() => {
        for (const watcher of watchers) watcher.closed.abort();
      });
    return { watchers, stop, opened };
  }
}
