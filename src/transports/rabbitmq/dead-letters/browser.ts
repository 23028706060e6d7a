import type { Message } from "amqplib";
import type { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { Condition, ignore, onAbort } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import type { Line } from "../client/line.ts";
import { awaitVacancy } from "../client/lock.ts";
import { tagged, type Wire } from "../client/wire.ts";
import { MAX_PREFETCH } from "../consume/shared-claim.ts";

const SILENCE_LIMIT = 10_000;
/** To settle one delivery, the broker walks through all that its channel holds. So they are spread over several. */
const CHANNELS = 64;
const LEAST_PER_CHANNEL = 2048;
const TAGS = 2 ** 32;

/** Stands for a delivery that is held: its channel and its tag. */
export type Handle = number;

/**
 * AMQP cannot peek, and a queue does not keep its order through readings that are cut short. So this takes delivery of
 * a whole queue and keeps none of it. The broker holds each message meanwhile, and sends any of them again on request.
 */
export class Browser {
  readonly #line: Line;
  readonly #queue: string;
  /** Ends with any of the others, and they with it. */
  readonly #main: Wire;
  readonly #wires: Wire[] = [];
  readonly #acked = new Set<Wire>();
  #onDelivery: (message: Message, handle: Handle) => void = ignore;
  /** The queue's length when the visit began. */
  #total: Promise<number> | undefined;
  #held = 0;
  #removed = 0;

  private constructor(line: Line, main: Wire, queue: string) {
    this.#line = line;
    this.#main = main;
    this.#queue = queue;
  }

  /** What `work` does not remove goes back to the queue. Nothing else may read the queue meanwhile. */
  static use<T>(line: Line, queue: string, work: (browser: Browser) => Promise<T>): Promise<T> {
    return line.use((main) => {
      const browser = new Browser(line, main, queue);
      return work(browser).finally(() => browser.#close());
    });
  }

  /** With the messages that it holds. Until it has them all, some are on their way, so it counts as at the start. */
  async count(): Promise<number> {
    const total = await this.#length();
    if (this.#held + this.#removed < total) return total - this.#removed;
    const { messageCount } = await this.#main.race(this.#main.channel.checkQueue(this.#queue));
    return this.#wires.length > 0 ? messageCount + this.#held : total - this.#removed;
  }

  /** Shows every message that is there now, in no known order. */
  async visitAll(visit: (message: Message, handle: Handle) => void): Promise<void> {
    const total = await this.#length();
    const share = Math.min(Math.max(Math.ceil(total / CHANNELS), LEAST_PER_CHANNEL), MAX_PREFETCH);
    for (let left = total; left > 0; left -= share) {
      const wire = await this.#addWire();
      const arrival = this.#receive(Math.min(left, share), (message, handle) => {
        visit(message, handle);
        return true;
      });
      await Promise.all([arrival, wire.subscribe(this.#queue, share)]);
    }
  }

  /**
   * Has messages sent again, under new handles. A message that is given back goes ahead of those that have come since,
   * and frees the credit for its own delivery. `accept` must be true for each of them.
   */
  fetch(handles: readonly Handle[], accept: (message: Message, handle: Handle) => boolean): Promise<void> {
    for (const handle of handles) this.#wireOf(handle).channel.nack(tagged(handle % TAGS));
    return this.#receive(handles.length, (message, handle) => {
      const isBack = message.fields.redelivered && accept(message, handle);
      if (isBack) this.#held--;
      return isBack;
    });
  }

  remove(handle: Handle): void {
    const wire = this.#wireOf(handle);
    wire.channel.ack(tagged(handle % TAGS));
    this.#acked.add(wire);
    this.#held--;
    this.#removed++;
  }

  #length(): Promise<number> {
    this.#total ??= awaitVacancy(this.#main, this.#queue).then((length) => length || this.#recount());
    return this.#total;
  }

  #wireOf(handle: Handle): Wire {
    this.#main.ended.throwIfAborted();
    return this.#wires[Math.floor(handle / TAGS)] as Wire;
  }

  async #addWire(): Promise<Wire> {
    const wire = await this.#line.open();
    const base = (this.#wires.push(wire) - 1) * TAGS;
    wire.onDelivery = (message): void => {
      this.#held++;
      this.#onDelivery(message, base + message.fields.deliveryTag);
    };
    onAbort(this.#main.ended, () => void wire.close());
    onAbort(wire.ended, () => {
      if (this.#wires.length > 0) void this.#main.close(wire.ended.reason as LanebusError);
    });
    return wire;
  }

  /** A quorum queue that is slow to answer is counted as empty, so a zero is put to the test. */
  async #recount(): Promise<number> {
    const first = await this.#line.use(({ channel }) => channel.get(this.#queue));
    return first ? first.fields.messageCount + 1 : 0;
  }

  /** Waits until `accept` has been true `count` times. Other deliveries are only held. */
  async #receive(count: number, accept: (message: Message, handle: Handle) => boolean): Promise<void> {
    const complete = new Condition();
    let left = count;
    this.#onDelivery = (message, handle): void => {
      if (left > 0 && accept(message, handle) && --left === 0) complete.notify();
    };
    for (let before = -1; left > 0; await endsWithin(SILENCE_LIMIT, this.#main.race(complete.wait()))) {
      this.#main.ended.throwIfAborted();
      if (left === before) throw unavailable(`Other software is consuming "${this.#queue}", or the queue has stalled`);
      before = left;
    }
  }

  async #close(): Promise<void> {
    this.#onDelivery = ignore;
    await Promise.all([...this.#acked].map((wire) => wire.race(wire.awaitAcks(this.#queue))));
    await Promise.all(this.#wires.splice(0).map((wire) => wire.close()));
  }
}
