import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { endsWithin } from "../../../support/time.ts";
import type { Clock } from "../client/clock.ts";
import type { Access } from "../state/record-queue.ts";
import type { Parcel, Receipt } from "./outlet.ts";

const CHECK_TIME = 5000;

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
      await channel.checkExchange(names.events);
      // The alternate serves until it is bound, and it goes when its binding does.
      await channel.assertExchange(this.nameOf(term), "fanout", { autoDelete: true, alternateExchange: names.events });
      await channel.bindExchange(names.events, this.nameOf(term), "");
    });
    // By now the term may have been revoked, and this would have opened it again.
    this.#checkTime(deadline);
    this.#openTerm = term;
  }

  /**
   * Sends mandatory parcels through an open gate. One that comes back has no listener, or else met a gate that another
   * relay declared just as the main exchange was deleted. So it goes once more, when that exchange is known to be there.
   */
  async send(parcels: readonly Parcel[]): Promise<Receipt[]> {
    const { line, names, outlet } = this.#access;
    const receipts = await outlet.send(parcels);
    const returned = parcels.filter((_, index) => receipts[index] === "returned");
    if (returned.length === 0) return receipts;
    const checking = line.use(({ channel }) => channel.checkExchange(names.events));
    if (!(await endsWithin(CHECK_TIME, checking))) throw unavailable("RabbitMQ is slow to answer");
    await checking;
    const again = await outlet.send(returned);
    return receipts.map((receipt) => (receipt === "returned" ? again.shift() : receipt));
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
