import { LanebusError } from "../../../errors.ts";
import { ignore } from "../../../support/async.ts";
import { afterUnref, sleep } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import type { Wire } from "../client/wire.ts";
import type { Access } from "../state/record-queue.ts";
import type { Registry } from "../state/registry.ts";
import { DUE_KEY, PRIVATE } from "../storage/topology.ts";
import { type Delays, headerOf, rungsTo } from "./delays.ts";

/** In intervals: how late a probe must be. An election passes sooner. */
const PATIENCE = 4;
/** About the most that one bus keeps waiting on a long rung. */
const PROBES_PER_RUNG = 64;

interface Rung {
  readonly wait: number;
  /** When each probe that is under way was sent, oldest first. */
  sentAt: number[];
  /** Since when its queue has had nothing that is still to expire. */
  emptySince: number;
  stalled: boolean;
}

/**
 * A rung whose dead-letter worker has gone keeps what expires, where AMQP can neither count nor reach it. So this sends
 * probes down each rung. One expires as soon as it is at the head: when the queue is empty, or after the rung's wait.
 */
export class Probes {
  readonly #access: Access;
  readonly #registry: Registry;
  readonly #delays: Delays;
  readonly #interval: number;
  readonly #rungs = new Map<number, Rung>();
  #kept = false;

  constructor(access: Access, registry: Registry, delays: Delays, interval: number) {
    this.#access = access;
    this.#registry = registry;
    this.#delays = delays;
    this.#interval = interval;
  }

  get problem(): string | undefined {
    const stalled = [...this.#rungs.values()].filter(({ stalled }) => stalled);
    if (stalled.length === 0) return undefined;
    const queues = stalled.map(({ wait }) => `"${this.#delays.nameOf(wait)}"`).join(", ");
    return `RabbitMQ is not passing on the delayed events and retries in ${queues}. They are kept. Unless the broker is only busy or has just restarted, restart the node that leads each of those queues.`;
  }

  async keep(stop: AbortSignal): Promise<void> {
    if (this.#kept) return;
    this.#kept = true;
    for (await this.#pause(stop); !stop.aborted; await this.#pause(stop)) {
      if (this.#registry.latest.longestWait === undefined) continue;
      await this.#access.line.use((wire) => this.#watch(wire)).catch(ignore);
      // Probes may have come out while nothing listened.
      this.#rungs.clear();
    }
  }

  #pause(stop: AbortSignal): Promise<void> {
    return sleep(this.#interval, stop, afterUnref);
  }

  async #watch(wire: Wire): Promise<void> {
    const { channel, ended } = wire;
    const { names } = this.#access;
    // One word, so that no pattern matches it.
    const key = `@probe/${newToken()}`;
    const queue = names.own(key.slice(1));
    wire.onDelivery = ({ content }): void => this.#arrived(content.toString());
    await channel.assertQueue(queue, PRIVATE);
    await channel.consume(queue, ignore, { noAck: true });
    for (; !ended.aborted; await this.#pause(ended)) {
      // Each time, since the exchange may have been declared anew.
      await channel.bindQueue(queue, names.events, key);
      const wasStalled = this.problem !== undefined;
      await Promise.all(rungsTo(this.#registry.latest.longestWait ?? 0).map((wait) => this.#probe(wire, key, wait)));
      if (this.problem && !wasStalled) this.#access.report(new LanebusError("BROKER_REFUSED", this.problem));
    }
  }

  async #probe({ channel, ended }: Wire, key: string, wait: number): Promise<void> {
    const name = this.#delays.nameOf(wait);
    const rung = this.#rungs.get(wait) ?? { wait, sentAt: [], emptySince: Infinity, stalled: false };
    this.#rungs.set(wait, rung);
    const isEmpty = (await channel.checkQueue(name)).messageCount === 0;
    const now = performance.now();
    const [oldest = Infinity] = rung.sentAt;
    rung.emptySince = isEmpty ? Math.min(rung.emptySince, now) : Infinity;
    const dueAt = Math.min(oldest + wait, Math.max(oldest, rung.emptySince));
    if (now - dueAt > PATIENCE * this.#interval) rung.stalled = true;
    if (ended.aborted || (!isEmpty && now - (rung.sentAt.at(-1) ?? -Infinity) < wait / PROBES_PER_RUNG)) return;
    rung.sentAt.push(now);
    const options = { expiration: 1, CC: DUE_KEY, headers: { [headerOf(wait)]: true } };
    if (await this.#access.outlet.sendJson(name, key, `${wait} ${now}`, options).catch(ignore)) return;
    rung.sentAt = rung.sentAt.filter((at) => at !== now);
    // A queue with no leader counts as empty too.
    rung.emptySince = Infinity;
  }

  #arrived(json: string): void {
    const [wait = 0, sentAt = 0] = json.slice(1, -1).split(" ").map(Number);
    const rung = this.#rungs.get(wait);
    if (rung) Object.assign(rung, { sentAt: rung.sentAt.filter((at) => at > sentAt), stalled: false });
  }
}
