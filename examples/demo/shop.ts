import { setTimeout as sleep } from "node:timers/promises";
import { type Bus, defineEvent, PermanentError } from "lanebus";
import { type Ticket, TicketCreated, TicketUpdated } from "./events.ts";

interface Order {
  id: string;
  ticketId: string;
  total: number;
  email: string;
}

interface Venue {
  id: string;
  seats: number;
  version: number;
}

const OrderPlaced = defineEvent<Order>("order.placed", { key: (order) => order.id });
const PaymentCaptured = defineEvent<Order>("payment.captured", { key: (order) => order.id });
const VenueUpdated = defineEvent<Venue>("venue.updated", {
  key: (venue) => venue.id,
  version: (venue) => venue.version,
});

const TICKETS = 60;
const VENUES = 8;
const DECLINES = ["The card was declined: insufficient funds", "The card has expired", "3-D Secure was not completed"];

const pick = (count: number): number => Math.floor(Math.random() * count);
const work = (ms: number): Promise<void> => sleep(ms * (0.5 + Math.random()));
/** Goes from 0 to 1 and back in `period` ms. */
const wave = (period: number): number => (1 - Math.cos((performance.now() / period) * 2 * Math.PI)) / 2;

/** Each fails once, for good, which parks it. So a replay succeeds, and lets its later prices through. */
const damaged = new Set(["ticket-13", "ticket-42"]);

/** Two tickets' rows are locked at any time, each for half a minute. */
async function savePrice({ id }: Ticket): Promise<void> {
  await work(30);
  if (damaged.delete(id)) throw new PermanentError(`new row for relation "tickets" violates a check constraint`);
  const turn = Math.floor(performance.now() / 15_000);
  const locked = [turn, turn + 1].map((each) => `ticket-${(each * 7) % TICKETS}`);
  if (locked.includes(id)) throw new Error(`could not obtain lock on row in relation "tickets"`);
}

/** The shop's services, each with trouble of its own. `join` gives a new bus: one instance of a service. */
export function defineServices(join: (service: string) => Bus): void {
  for (let copy = 0; copy < 3; copy++) {
    join("orders")
      .group("orders", { retry: { maxDelay: 4000 } })
      .on(TicketCreated, savePrice)
      .on(TicketUpdated, savePrice);
  }
  for (let copy = 0; copy < 2; copy++) {
    // Declines are random, so a replay nearly always succeeds.
    join("payments")
      .group("payments")
      .on(OrderPlaced, async (order, ctx) => {
        await work(120);
        if (Math.random() < 0.02) throw new PermanentError(DECLINES[pick(DECLINES.length)] as string);
        await ctx.publish(PaymentCaptured, order);
      });
  }
  // Too slow for a rush, so its backlog comes and goes.
  join("emails")
    .group("emails", { concurrency: 4 })
    .on(OrderPlaced, () => work(130))
    .on(PaymentCaptured, () => work(130));
  const versions = new Map<string, number>();
  join("search")
    .group("search")
    .on("ticket.*", () => work(20))
    .on(VenueUpdated, ({ id, version }) => void versions.set(id, version), {
      currentVersion: (id) => versions.get(id),
      firstVersion: 1,
    });
  join("audit")
    .group("audit")
    .on("*", () => work(5));
}

/** Publishes in waves until `stop` aborts. */
export async function keepSelling(bus: Bus, stop: AbortSignal): Promise<void> {
  let orders = 0;
  for (let tick = 0; !stop.aborted; tick++) {
    const publishes: Promise<unknown>[] = [];
    for (let left = 2 + wave(37_000) * 4 + Math.random(); left >= 1; left--) {
      const ticket = { id: `ticket-${pick(TICKETS)}`, price: 20 + pick(80) };
      publishes.push(bus.publish(pick(10) === 0 ? TicketCreated : TicketUpdated, ticket));
    }
    for (let left = 0.3 + wave(55_000) * 2.2 + Math.random(); left >= 1; left--) {
      const email = `fan${pick(900)}@example.com`;
      const order = { id: `order-${++orders}`, ticketId: `ticket-${pick(TICKETS)}`, total: 20 + pick(200), email };
      publishes.push(bus.publish(OrderPlaced, order, { metadata: { channel: pick(3) === 0 ? "app" : "web" } }));
    }
    if (tick % 3 === 0) {
      const serial = tick / 3;
      const venue = {
        id: `venue-${serial % VENUES}`,
        seats: 500 + pick(500),
        version: Math.floor(serial / VENUES) + 1,
      };
      // Now and then a version is late, and the ones after it wait.
      publishes.push(bus.publish(VenueUpdated, venue, serial % 67 === 3 ? { delay: 25_000 } : {}));
    }
    await Promise.all([...publishes, sleep(100)]);
  }
}
