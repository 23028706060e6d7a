import { LanebusError } from "../../../errors.ts";
import { ignore } from "../../../support/async.ts";
import { afterUnref, every, sleep } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Services } from "../services.ts";
import { DUE_KEY, PRIVATE } from "../storage/topology.ts";
import { headerOf, levelsTo } from "./levels.ts";

/** In intervals: how late a probe must be. An election passes sooner. */
const PATIENCE = 4;
/** About the most that one bus keeps waiting on a long level. */
const PROBES_PER_LEVEL = 64;

interface DelayLevel {
  readonly wait: number;
  /** When each probe that is under way was sent, oldest first. */
  sentAt: number[];
  /** Since when its queue has had nothing that is still to expire. */
  emptySince: number;
  stalled: boolean;
}

/**
 * A level whose dead-letter worker has gone keeps what expires, where AMQP can neither count nor reach it. So this sends
 * probes down each level. One expires as soon as it is at the head: when the queue is empty, or after the level's wait.
 */
export class Probes {
  readonly #services: Services;
  readonly #levels = new Map<number, DelayLevel>();

  constructor(services: Services) {
    this.#services = services;
  }

  get problem(): string | undefined {
    const stalled = [...this.#levels.values()].filter(({ stalled }) => stalled);
    if (stalled.length === 0) return undefined;
    const queues = stalled.map(({ wait }) => `"${this.#services.names.level(wait)}"`).join(", ");
    return `RabbitMQ is not passing on the delayed events and retries in ${queues}. They are kept. Unless the broker is only busy or has just restarted, restart the node that leads each of those queues.`;
  }

  keep(): Promise<void> {
    const { connection, registry, options, closed } = this.#services;
    return every(options.checkInterval, closed, async () => {
      if (registry.latest.longestWait === undefined) return;
      // Probes may come out while nothing listens.
      await connection.use((channel) => this.#watch(channel)).finally(() => this.#levels.clear());
    });
  }

  async #watch(channel: ManagedChannel): Promise<void> {
    const { amqp, ended } = channel;
    const { names, options } = this.#services;
    // One word, so that no pattern matches it.
    const key = `@probe/${newToken()}`;
    const queue = names.own(key.slice(1));
    channel.onDelivery = ({ content }): void => this.#arrived(content.toString());
    await amqp.assertQueue(queue, PRIVATE);
    await amqp.consume(queue, ignore, { noAck: true });
    for (; !ended.aborted; await sleep(options.checkInterval, ended, afterUnref)) {
      // Each time, since the exchange may have been declared anew.
      await amqp.bindQueue(queue, names.events, key);
      const wasStalled = this.problem !== undefined;
      await Promise.all(
        levelsTo(this.#services.registry.latest.longestWait ?? 0).map((wait) => this.#probe(channel, key, wait)),
      );
      if (this.problem && !wasStalled) this.#services.report(new LanebusError("BROKER_REFUSED", this.problem));
    }
  }

  async #probe({ amqp, ended }: ManagedChannel, key: string, wait: number): Promise<void> {
    const name = this.#services.names.level(wait);
    const level = this.#levels.get(wait) ?? { wait, sentAt: [], emptySince: Infinity, stalled: false };
    this.#levels.set(wait, level);
    const isEmpty = (await amqp.checkQueue(name)).messageCount === 0;
    const now = performance.now();
    const [oldest = Infinity] = level.sentAt;
    level.emptySince = isEmpty ? Math.min(level.emptySince, now) : Infinity;
    const dueAt = Math.min(oldest + wait, Math.max(oldest, level.emptySince));
    if (now - dueAt > PATIENCE * this.#services.options.checkInterval) level.stalled = true;
    if (ended.aborted || (!isEmpty && now - (level.sentAt.at(-1) ?? -Infinity) < wait / PROBES_PER_LEVEL)) return;
    level.sentAt.push(now);
    const options = { expiration: 1, CC: DUE_KEY, headers: { [headerOf(wait)]: true } };
    if (await this.#services.publisher.sendJson(name, key, `${wait} ${now}`, options).catch(ignore)) return;
    level.sentAt = level.sentAt.filter((at) => at !== now);
    // A queue with no leader counts as empty too.
    level.emptySince = Infinity;
  }

  #arrived(json: string): void {
    const [wait = 0, sentAt = 0] = json.slice(1, -1).split(" ").map(Number);
    const level = this.#levels.get(wait);
    if (level) Object.assign(level, { sentAt: level.sentAt.filter((at) => at > sentAt), stalled: false });
  }
}
