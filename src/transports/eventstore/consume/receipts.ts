import { ignore, Mutex } from "../../../support/async.ts";
import { after, afterUnref, type Cancel } from "../../../support/time.ts";
import { type FeedEntry, linkOf } from "./entry.ts";
import { LARGEST_BATCH, type Subscription, type Verdict } from "./subscription.ts";

/** The next pull sends the verdicts; this is for when none follows. */
const SEND_DELAY = 5;
const RESEND_DELAY = 500;
const MAX_REMEMBERED = 10_000;

/** One event that the server has given to this instance. */
export interface Receipt {
  readonly entry: FeedEntry;
  /** What the server knows it by: for a link or a replayed event, not its `eventId`. */
  readonly id: string;
  /** The same on every delivery. A stream can hold one id twice. */
  readonly key: string;
  /** When the server may take it back, by `performance.now`. */
  deadline: number;
  started: boolean;
  /** What its ack is to be. */
  verdict: "ack" | "Park";
}

export function remember<Value>(memory: Map<string, Value>, key: string, value: Value): void {
  memory.set(key, value);
  if (memory.size > MAX_REMEMBERED) memory.delete(memory.keys().next().value as string);
}

/** The events that this instance has of one subscription, and the verdicts on them, which go out in batches. */
export class Receipts {
  readonly #subscription: Subscription;
  readonly #inHand = new Map<string, Receipt>();
  readonly #unsent = new Map<Receipt, Verdict>();
  /** The server accepts a late verdict, ignores it, and gives the event out again. */
  readonly #late = new Map<string, Verdict>();
  readonly #sends = new Mutex();
  #cancelSend: Cancel | undefined;
  #closed = false;

  constructor(subscription: Subscription) {
    this.#subscription = subscription;
  }

  get size(): number {
    return this.#inHand.size;
  }

  get hasUnsent(): boolean {
    return this.#unsent.size > 0;
  }

  /** Undefined for an event that is still in hand, or that was settled too late. */
  issue(entry: FeedEntry, deadline: number): Receipt | undefined {
    const id = linkOf(entry, "ack")?.split("/").pop() ?? "";
    const key = `${id} ${entry.title}`;
    const held = this.#inHand.get(key);
    if (held) {
      held.deadline = deadline;
      return undefined;
    }
    const receipt: Receipt = { entry, id, key, deadline, started: false, verdict: "ack" };
    const verdict = this.#late.get(key);
    this.#inHand.set(key, receipt);
    if (!verdict) return receipt;
    this.#late.delete(key);
    this.settle(receipt, verdict);
    return undefined;
  }

  settle(receipt: Receipt, verdict: Verdict): void {
    this.#inHand.delete(receipt.key);
    // Past its deadline the event is back already, and a nack could take it from another instance.
    if (this.#noteIfLate(receipt, verdict) && verdict === "Retry") return;
    this.#unsent.set(receipt, verdict);
    if (!this.#closed) this.#cancelSend ??= after(SEND_DELAY, this.#sendUnasked);
  }

  /** Sends every verdict so far. */
  send(): Promise<void> {
    return this.#sends.run(async () => {
      this.#cancelSend?.();
      this.#cancelSend = undefined;
      const unsent = [...this.#unsent];
      for (const verdict of ["ack", "Park", "Retry"] as const) {
        const receipts = unsent.filter((pair) => pair[1] === verdict).map(([receipt]) => receipt);
        while (receipts.length > 0) await this.#sendBatch(verdict, receipts.splice(0, LARGEST_BATCH));
      }
    });
  }

  /** Gives back what is in hand. In an outage, the server's timeout does that instead. */
  async close(): Promise<void> {
    this.#closed = true;
    for (const receipt of this.#inHand.values()) this.settle(receipt, "Retry");
    await this.send().catch(() => this.send().catch(ignore));
  }

  async #sendBatch(verdict: Verdict, receipts: Receipt[]): Promise<void> {
    const ids = receipts.map(({ id }) => id);
    try {
      await this.#subscription.settle(verdict, ids);
    } catch (error) {
      if (!this.#closed) this.#cancelSend ??= afterUnref(RESEND_DELAY, this.#sendUnasked);
      throw error;
    }
    for (const receipt of receipts) {
      this.#unsent.delete(receipt);
      this.#noteIfLate(receipt, verdict);
    }
  }

  #noteIfLate({ key, deadline }: Receipt, verdict: Verdict): boolean {
    const late = performance.now() >= deadline;
    if (late && verdict !== "Retry") remember(this.#late, key, verdict);
    return late;
  }

  readonly #sendUnasked = (): void => void this.send().catch(ignore);
}
