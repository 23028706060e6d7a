import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { Confirm, OutgoingMessage } from "../client/confirm-publisher.ts";
import { inTime } from "../client/errors.ts";
import type { Services } from "../services.ts";

/**
 * RabbitMQ can neither drop a duplicate nor refuse a message that comes too late. So each term of an outbox relay
 * publishes through an exchange of its own, and the next term deletes that before it sends anything.
 */
export class FencingExchanges {
  readonly #services: Services;
  #openTerm: string | undefined;

  constructor(services: Services) {
    this.#services = services;
  }

  nameOf(term: string): string {
    return this.#services.names.own(`relay/${term}`);
  }

  async open(term: string, deadline: number): Promise<void> {
    if (term === this.#openTerm) return;
    const { connection, names } = this.#services;
    this.#checkTime(deadline);
    await connection.use(async ({ amqp }) => {
      await amqp.checkExchange(names.events);
      // The alternate serves until it is bound, and it goes when its binding does.
      await amqp.assertExchange(this.nameOf(term), "fanout", { autoDelete: true, alternateExchange: names.events });
      await amqp.bindExchange(names.events, this.nameOf(term), "");
    });
    // By now the term may have been revoked, and this would have opened it again.
    this.#checkTime(deadline);
    this.#openTerm = term;
  }

  /**
   * Sends mandatory messages through a term's exchange. One that comes back has no listener, or else another relay
   * declared that exchange just as the main one was deleted. So it goes once more, when the main one is known to be there.
   */
  async send(messages: readonly OutgoingMessage[]): Promise<Confirm[]> {
    const { connection, names, publisher } = this.#services;
    const confirms = await publisher.send(messages);
    const returned = messages.filter((_, index) => confirms[index] === "returned");
    if (returned.length === 0) return confirms;
    const checking = connection.use(({ amqp }) => amqp.checkExchange(names.events));
    await inTime(checking, () => unavailable("RabbitMQ is slow to answer"));
    const again = await publisher.send(returned);
    return confirms.map((confirm) => (confirm === "returned" ? again.shift() : confirm));
  }

  forget(): void {
    this.#openTerm = undefined;
  }

  revoke(terms: readonly string[]): Promise<void> {
    return this.#services.connection.use(async ({ amqp }) => {
      for (const term of terms) await amqp.deleteExchange(this.nameOf(term));
    });
  }

  #checkTime(deadline: number): void {
    if (this.#services.clock.now() > deadline)
      throw new LanebusError("UNAVAILABLE", "The relay's lease ran out before it sent.");
  }
}
