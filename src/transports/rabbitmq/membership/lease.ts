import type { Channel, Options } from "amqplib";
import { ownershipLost } from "../../../kit/assignment.ts";
import { LEASE_TIME } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { afterUnref, sleep } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { ManagedConnection } from "../client/managed-connection.ts";
import { HEARTBEAT } from "../options.ts";
import type { Names } from "../storage/names.ts";

const MARGIN = 500;
const PROBE_INTERVAL = 500;
/** Declaring it again renews it. */
const LEASE_QUEUE: Options.AssertQueue = { expires: LEASE_TIME, arguments: { "x-queue-type": "classic" } };

/**
 * The broker gives a silent client's queues to others after two heartbeats at the soonest. So they are ours for that
 * long after the sending of any request that it has answered.
 */
export class HeartbeatLease {
  readonly #connection: ManagedConnection;
  readonly #names: Names;
  #expiresAt = Infinity;
  #queue: { readonly name: string; declared: boolean };
  /** The queue of a lease that is over, which others need not wait for. */
  #oldQueue: string | undefined;

  constructor(connection: ManagedConnection, names: Names) {
    this.#connection = connection;
    this.#names = names;
    this.#queue = this.#newQueue();
  }

  /** Whether a queue has been read alone under it. */
  get isInUse(): boolean {
    return this.#queue.declared;
  }

  /** Gives the name of an empty queue, which the broker keeps for as long as this lease may last. */
  async showOnBroker(amqp: Channel): Promise<string> {
    const queue = this.#queue;
    if (!queue.declared) await amqp.assertQueue(queue.name, LEASE_QUEUE);
    queue.declared = true;
    return queue.name;
  }

  /** Drops the connection if the lease has run out. */
  readonly check = (): void => {
    if (performance.now() < this.#expiresAt) return;
    this.#expiresAt = Infinity;
    this.#connection.drop(ownershipLost());
  };

  async keep(stop: AbortSignal): Promise<void> {
    const watch = setInterval(this.check, PROBE_INTERVAL).unref();
    while (!stop.aborted) {
      this.#renew(performance.now());
      await this.#connection.use((channel) => this.#probe(channel)).catch(ignore);
      this.#expiresAt = Infinity;
      if (this.#queue.declared) this.#oldQueue = this.#queue.name;
      this.#queue = this.#newQueue();
      await sleep(PROBE_INTERVAL / 5, stop, afterUnref);
    }
    clearInterval(watch);
  }

  #newQueue(): { name: string; declared: boolean } {
    return { name: this.#names.own(`lease/${newToken()}`), declared: false };
  }

  #renew(from: number): void {
    const heartbeat = this.#connection.heartbeat ?? HEARTBEAT;
    this.#expiresAt = heartbeat === 0 ? Infinity : from + 2000 * heartbeat - MARGIN;
  }

  async #probe(channel: ManagedChannel): Promise<void> {
    const old = this.#oldQueue;
    this.#oldQueue = undefined;
    if (old) this.#connection.use(({ amqp }) => amqp.deleteQueue(old)).catch(ignore);
    while (!channel.ended.aborted) {
      const sentAt = performance.now();
      const { name, declared } = this.#queue;
      await (declared ? channel.amqp.assertQueue(name, LEASE_QUEUE) : channel.amqp.prefetch(1));
      this.check();
      if (!channel.ended.aborted) this.#renew(sentAt);
      await sleep(PROBE_INTERVAL, channel.ended, afterUnref);
    }
  }
}
