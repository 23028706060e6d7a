import { ignore, Mutex } from "../../../support/async.ts";
import { after, afterUnref, type Cancel } from "../../../support/time.ts";
import { type FeedEntry, linkOf } from "./entry.ts";
import { type AckAction, LARGEST_BATCH, type Subscription } from "./subscription.ts";

/** The next pull sends the acks; this is for when none follows. */
const SEND_DELAY = 5;
const RESEND_DELAY = 500;
const MAX_REMEMBERED = 10_000;

/** One event that the server has given to this instance. */
export interface InFlightEvent {
  readonly entry: FeedEntry;
  /** What the server knows it by: for a link or a replayed event, not its `eventId`. */
  readonly id: string;
  /** The same on every delivery. A stream can hold one id twice. */
  readonly key: string;
  /** When the server may take it back, by `performance.now`. */
  deadline: number;
  started: boolean;
  /** What its ack is to be. */
  action: "ack" | "Park";
}

export function remember<Value>(memory: Map<string, Value>, key: string, value: Value): void {
  memory.set(key, value);
  if (memory.size > MAX_REMEMBERED) memory.delete(memory.keys().next().value as string);
}

/** The events that this instance has of one subscription, and their acks and nacks, which go out in batches. */
export class InFlight {
  readonly #subscription: Subscription;
  readonly #unsettled = new Map<string, InFlightEvent>();
  readonly #unsent = new Map<InFlightEvent, AckAction>();
  /** The server accepts a late ack, ignores it, and gives the event out again. */
  readonly #late = new Map<string, AckAction>();
  readonly #sends = new Mutex();
  #cancelSend: Cancel | undefined;
  #closed = false;

  constructor(subscription: Subscription) {
    this.#subscription = subscription;
  }

  get size(): number {
    return this.#unsettled.size;
  }

  get hasUnsent(): boolean {
    return this.#unsent.size > 0;
  }

  /** Undefined for an event that is still in flight, or that was settled too late. */
  add(entry: FeedEntry, deadline: number): InFlightEvent | undefined {
    const id = linkOf(entry, "ack")?.split("/").pop() ?? "";
    const key = `${id} ${entry.title}`;
    const held = this.#unsettled.get(key);
    if (held) {
      held.deadline = deadline;
      return undefined;
    }
    const event: InFlightEvent = { entry, id, key, deadline, started: false, action: "ack" };
    const action = this.#late.get(key);
    this.#unsettled.set(key, event);
    if (!action) return event;
    this.#late.delete(key);
    this.settle(event, action);
    return undefined;
  }

  settle(event: InFlightEvent, action: AckAction): void {
    this.#unsettled.delete(event.key);
    // Past its deadline the event is back already, and a nack could take it from another instance.
    if (this.#noteIfLate(event, action) && action === "Retry") return;
    this.#unsent.set(event, action);
    if (!this.#closed) this.#cancelSend ??= after(SEND_DELAY, this.#sendOnTimer);
  }

  /** Sends every ack and nack so far. */
  send(): Promise<void> {
    return this.#sends.run(async () => {
      this.#cancelSend?.();
      this.#cancelSend = undefined;
      const unsent = [...this.#unsent];
      for (const action of ["ack", "Park", "Retry"] as const) {
        const events = unsent.filter((pair) => pair[1] === action).map(([event]) => event);
        while (events.length > 0) await this.#sendBatch(action, events.splice(0, LARGEST_BATCH));
      }
    });
  }

  /** Gives back what is in flight. In an outage, the server's timeout does that instead. */
  async close(): Promise<void> {
    this.#closed = true;
    for (const event of this.#unsettled.values()) this.settle(event, "Retry");
    await this.send().catch(() => this.send().catch(ignore));
  }

  async #sendBatch(action: AckAction, events: InFlightEvent[]): Promise<void> {
    const ids = events.map(({ id }) => id);
    try {
      await this.#subscription.settle(action, ids);
    } catch (error) {
      if (!this.#closed) this.#cancelSend ??= afterUnref(RESEND_DELAY, this.#sendOnTimer);
      throw error;
    }
    for (const event of events) {
      this.#unsent.delete(event);
      this.#noteIfLate(event, action);
    }
  }

  #noteIfLate({ key, deadline }: InFlightEvent, action: AckAction): boolean {
    const late = performance.now() >= deadline;
    if (late && action !== "Retry") remember(this.#late, key, action);
    return late;
  }

  readonly #sendOnTimer = (): void => void this.send().catch(ignore);
}
