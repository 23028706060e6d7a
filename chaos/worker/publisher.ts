import type { Bus, PublishOptions } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import type { Flow, HistoryWriter } from "../history.ts";
import { Random } from "../random.ts";
import { definitionOf, delayOf, JAM_EVENTS, type Jam, jammed, KEYS_PER_PUBLISHER, type Payload } from "../traffic.ts";
import type { Plan } from "./plan.ts";
import { ROLLBACK, type WorkerStore } from "./store.ts";

const INTERVAL = 50;
/** Most brokers take a key's events one round trip after another, so a long line of them takes long to clear. */
const MAX_UNANSWERED_OF_KEY = 8;
const MAX_PER_ROUND = 1000;
/** Transactions that are open at once. Each has keys of its own, as under row locks. */
const WRITERS = 5;
const MAX_PER_TRANSACTION = 20;
const TRANSACTIONS_PER_ROLLBACK = 50;

/** Publishes at a steady rate, without awaiting one call before the next. */
export class Publisher {
  rate = 0;
  readonly #bus: Bus;
  readonly #history: HistoryWriter;
  readonly #id: number;
  readonly #outbox: WorkerStore | undefined;
  readonly #random: Random;
  readonly #issued = new Map<string, number>();
  readonly #unanswered = new Map<number, number>();
  readonly #jams = new Set<{ jam: Jam; since: number; key: number; sent: number }>();

  constructor(bus: Bus, history: HistoryWriter, { id, seed }: Plan, outbox: WorkerStore | undefined) {
    this.#bus = bus;
    this.#history = history;
    this.#id = id;
    this.#outbox = outbox;
    this.#random = new Random(seed, id);
  }

  jam(jam: Jam): void {
    const key = this.#id * KEYS_PER_PUBLISHER + this.#random.between(0, KEYS_PER_PUBLISHER);
    this.#jams.add({ jam, since: this.#history.now(), key, sent: 0 });
  }

  async run(stop: AbortSignal): Promise<void> {
    const outbox = this.#outbox;
    if (!outbox) return this.#steadily(stop, 1, (count) => this.#sendAll(this.#draw(Math.min(count, MAX_PER_ROUND))));
    const write = (writer: number): Promise<void> =>
      this.#steadily(stop, WRITERS, (count) => this.#commit(outbox, Math.min(count, MAX_PER_TRANSACTION), writer));
    await Promise.all(Array.from({ length: WRITERS }, (_, writer) => write(writer)));
  }

  /** Gives `publish` the number of events that are due, for one of `sharers` loops. */
  async #steadily(stop: AbortSignal, sharers: number, publish: (count: number) => unknown): Promise<void> {
    for (let last = performance.now(); !stop.aborted; await sleep(last + INTERVAL - performance.now(), stop)) {
      const now = performance.now();
      const count = (this.rate * (now - last)) / 1000 / sharers;
      last = now;
      if (count > 0) await publish(count);
    }
  }

  #sendAll(steps: Payload[]): void {
    this.#history.write("publish", this.#id, steps);
    for (const step of steps) this.#send(step);
  }

  /** Short runs of one key, so that neighbours are often in flight together. */
  #draw(count: number, firstKey = 0, keys = KEYS_PER_PUBLISHER): Payload[] {
    const from = this.#id * KEYS_PER_PUBLISHER + firstKey;
    const steps: Payload[] = [];
    for (let tries = 0; steps.length < count && tries < count; tries++) {
      const key = from + this.#random.between(0, keys);
      if ((this.#unanswered.get(key) ?? 0) >= MAX_UNANSWERED_OF_KEY) continue;
      for (let run = this.#random.between(1, 5); run > 0; run--) {
        const lot = this.#random.between(0, 100);
        const flow: Flow = lot < 1 ? "delayed" : lot < 11 ? "unkeyed" : "ordered";
        steps.push(this.#next(key, flow));
      }
    }
    return [...steps, ...this.#drawJammed(from, from + keys)];
  }

  #drawJammed(from: number, to: number): Payload[] {
    const steps: Payload[] = [];
    for (const each of this.#jams) {
      const { jam, since, key } = each;
      if (key < from || key >= to) continue;
      for (let room = MAX_UNANSWERED_OF_KEY - (this.#unanswered.get(key) ?? 0); room > 0; room--)
        steps.push(jammed(this.#next(key, "ordered"), each.sent++, jam, since));
      if (each.sent >= JAM_EVENTS) this.#jams.delete(each);
    }
    return steps;
  }

  #next(key: number, flow: Flow): Payload {
    const n = (this.#issued.get(flow + key) ?? 0) + 1;
    this.#issued.set(flow + key, n);
    return { key, flow, n };
  }

  #publish(step: Payload, tx?: PublishOptions["tx"]): Promise<unknown> {
    return this.#bus.publish(definitionOf(step), step, { delay: delayOf(step), tx });
  }

  #send(step: Payload): void {
    const count = (change: number): unknown =>
      this.#unanswered.set(step.key, (this.#unanswered.get(step.key) ?? 0) + change);
    const answer = (kind: "confirm" | "reject"): void => {
      count(-1);
      this.#history.write(kind, this.#id, [step]);
    };
    count(1);
    this.#publish(step).then(
      () => answer("confirm"),
      () => answer("reject"),
    );
  }

  async #commit(outbox: WorkerStore, count: number, writer: number): Promise<void> {
    const keys = KEYS_PER_PUBLISHER / WRITERS;
    let steps: Payload[] = [];
    try {
      await outbox.transaction(async (tx) => {
        // Only now, since a connection that died in the pool is no fault of a publish.
        steps = this.#draw(count, writer * keys, keys);
        this.#history.write("publish", this.#id, steps);
        await Promise.all(steps.map((step) => this.#publish(step, tx)));
        if (this.#random.between(0, TRANSACTIONS_PER_ROLLBACK) === 0) throw ROLLBACK;
      });
      this.#history.write("confirm", this.#id, steps);
    } catch (error) {
      this.#history.write(error === ROLLBACK ? "rollback" : "undo", this.#id, steps);
    }
  }
}
