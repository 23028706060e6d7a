import { LEASE_TIME } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { awaitAbsence } from "../client/lock.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Services } from "../services.ts";

const LEAVING_TIME = 1500;

/**
 * Keeps a queue's next reader from starting while its last may be at work. The broker hands a queue on the moment that
 * a connection closes, which its instance may not hear of until its lease runs out. So a reader binds an exchange to
 * its lease's queue, and the broker deletes that exchange when the reader unbinds it or the lease expires.
 */
export class OwnershipFence {
  readonly #services: Services;
  readonly #exchange: string;
  #boundTo: string | undefined;
  #channel: ManagedChannel | undefined;

  constructor(services: Services, exchange: string) {
    this.#services = services;
    this.#exchange = exchange;
  }

  /** Before the first handler. `inherited` says that an earlier reader had some of these messages. */
  async enter(channel: ManagedChannel, inherited: boolean, stop: AbortSignal): Promise<void> {
    const { connection, lease } = this.#services;
    const { amqp } = channel;
    const exchange = this.#exchange;
    this.#channel = channel;
    const isFree =
      !inherited || (await awaitAbsence(connection, (probe) => probe.checkExchange(exchange), LEASE_TIME, stop));
    if (stop.aborted) return;
    // Whoever left it has had a whole lease to stop.
    if (!isFree) await amqp.deleteExchange(exchange);
    this.#boundTo = await lease.showOnBroker(amqp);
    await amqp.assertExchange(exchange, "fanout", { autoDelete: true, durable: false });
    await amqp.bindQueue(this.#boundTo, exchange, "");
  }

  /** Once its handlers have ended or been aborted. A failure costs the next reader only time. */
  async leave(): Promise<void> {
    const queue = this.#boundTo;
    if (queue === undefined) return;
    const unbind = ({ amqp }: ManagedChannel): Promise<unknown> => amqp.unbindQueue(queue, this.#exchange, "");
    // On the reader's own channel if it can, or a handover would double the channels of a group.
    const own = this.#channel as ManagedChannel;
    const unbinding = own.ended.aborted ? this.#services.connection.useInTurn(unbind) : own.race(unbind(own));
    await endsWithin(LEAVING_TIME, unbinding.catch(ignore));
  }
}
