import { LanebusError } from "../../errors.ts";
import type { Clock } from "./clock.ts";
import type { Access } from "./record-queue.ts";

/**
 * RabbitMQ can neither drop a duplicate nor refuse a message that comes too late. So each term of an outbox relay
 * publishes through an exchange of its own, and the next term deletes that before it sends anything.
 */
export class Gates {
  readonly #access: Access;
  readonly #clock: Clock;
  #openTerm: string | undefined;

  constructor(access: Access, clock: Clock) {
    this.#access = access;
    this.#clock = clock;
  }

  nameOf(term: string): string {
    return this.#access.names.own(`relay/${term}`);
  }

  async open(term: string, deadline: number): Promise<void> {
    if (term === this.#openTerm) return;
    const { line, names } = this.#access;
    this.#checkTime(deadline);
    await line.use(async ({ channel }) => {
      // A gate that led nowhere would swallow what the term's other relays send, and the broker would confirm it.
      await channel.checkExchange(names.events);
      // It must never drop a message: the alternate serves until it is bound, and it goes when its binding does.
      await channel.assertExchange(this.nameOf(term), "fanout", { autoDelete: true, alternateExchange: names.events });
      await channel.bindExchange(names.events, this.nameOf(term), "");
    });
    // By now the term may have been revoked, and this would have opened it again.
    this.#checkTime(deadline);
    this.#openTerm = term;
  }

  forget(): void {
    this.#openTerm = undefined;
  }

  revoke(terms: readonly string[]): Promise<void> {
    return this.#access.line.use(async ({ channel }) => {
      for (const term of terms) await channel.deleteExchange(this.nameOf(term));
    });
  }

  #checkTime(deadline: number): void {
    if (this.#clock.now() > deadline)
      throw new LanebusError("UNAVAILABLE", "The relay's lease ran out before it sent.");
  }
}
