import { type Order, OrderCancelled, OrderPaid, RefundDue, TicketReserved } from "../../examples/ticketing/events.ts";
import type { Bus } from "../../src/index.ts";

const OUTCOMES = { reserved: TicketReserved, paid: OrderPaid, cancelled: OrderCancelled, refunded: RefundDue };

type Outcome = keyof typeof OUTCOMES;

export interface Placed extends Order {
  readonly pays: boolean;
}

/** What the services' databases hold. */
export interface Tables {
  /** By order. */
  readonly statuses: ReadonlyMap<string, string>;
  /** The order that holds each ticket. */
  readonly holders: ReadonlyMap<string, string | null>;
}

/** Each story that an order may have, for one that pays and one that does not. */
const STORIES = {
  pays: ["reserved paid", "reserved cancelled refunded", "cancelled refunded"],
  leaves: ["reserved cancelled", "cancelled"],
};

/** Hears all that the saga says of each order, and holds it against what the customers did and what the services store. */
export class Books {
  readonly #orders: readonly Placed[];
  readonly #stories = new Map<string, Outcome[]>();
  /** The order that each ticket is reserved for, by the events so far. */
  readonly #holders = new Map<string, string>();
  readonly #doubleBookings: string[] = [];
  readonly #heard = new Set<string>();

  constructor(orders: readonly Placed[]) {
    this.#orders = orders;
  }

  listenOn(bus: Bus): void {
    const group = bus.group("books");
    for (const [outcome, event] of Object.entries(OUTCOMES))
      group.on(event, (order, { id }) => this.hear(id, outcome as Outcome, order));
  }

  /** An event may come again, but a step that ran twice would give it a new id. */
  hear(id: string, outcome: Outcome, { orderId, ticketId }: Order): void {
    if (this.#heard.has(id)) return;
    this.#heard.add(id);
    this.#stories.set(orderId, [...(this.#stories.get(orderId) ?? []), outcome]);
    const holder = this.#holders.get(ticketId);
    if (outcome === "reserved" && holder) this.#doubleBookings.push(`Ticket ${ticketId} was reserved twice at once`);
    if (outcome === "reserved") this.#holders.set(ticketId, orderId);
    if (outcome === "cancelled" && holder === orderId) this.#holders.delete(ticketId);
  }

  /** How many orders have each story. */
  get tally(): Map<string, number> {
    const tally = new Map<string, number>();
    for (const { orderId } of this.#orders)
      tally.set(this.#storyOf(orderId), (tally.get(this.#storyOf(orderId)) ?? 0) + 1);
    return tally;
  }

  /** What waiting cannot mend. */
  get wrongs(): string[] {
    const astray = this.#orders.filter(
      (order) => !storiesOf(order).some((story) => story.startsWith(this.#storyOf(order.orderId))),
    );
    return [...astray.map((order) => this.#describe(order)), ...this.#doubleBookings];
  }

  /** What is not yet as it should be at the end. */
  unfinished({ statuses, holders }: Tables): string[] {
    const orders = this.#orders.flatMap((order) => {
      const [story, status] = [this.#storyOf(order.orderId), statuses.get(order.orderId)];
      const isDone = storiesOf(order).includes(story) && status === (story.endsWith("paid") ? "paid" : "cancelled");
      return isDone ? [] : `${this.#describe(order)}, and its row says ${status}`;
    });
    const tickets = [...holders].filter(([ticket, holder]) => holder !== (this.#holders.get(ticket) ?? null));
    return [...orders, ...tickets.map(([ticket, holder]) => `The row of ticket ${ticket} has the order ${holder}`)];
  }

  #storyOf(orderId: string): string {
    return this.#stories.get(orderId)?.join(" ") ?? "";
  }

  #describe({ orderId, pays }: Placed): string {
    return `Order ${orderId}, with ${pays ? "a" : "no"} payment, was "${this.#storyOf(orderId)}"`;
  }
}

function storiesOf({ pays }: Placed): string[] {
  return pays ? STORIES.pays : STORIES.leaves;
}
