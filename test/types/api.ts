// Compiled by types.test.ts, and never run.
import type { JsMsg } from "@nats-io/jetstream";
import { expectTypeOf } from "vitest";
import { z } from "zod";
import {
  createBus,
  type DataOf,
  defineEvent,
  type Failure,
  type Group,
  type InputOf,
  memory,
} from "../../src/index.ts";

interface Order {
  id: string;
  placed: Date;
  lines: { shipped?: Date; count: number }[];
  customer: { toJSON(): string };
  state: "open" | "paid";
}

const Ticket = defineEvent("ticket.updated", {
  schema: z.object({ id: z.string(), price: z.number().default(0), at: z.coerce.date<string | Date>() }),
  key: (ticket) => ticket.id,
  version: (ticket) => ticket.price,
});
const Placed = defineEvent<Order>("order.placed", { key: (order) => order.placed.getTime() });
const Count = defineEvent<{ n: number }>("count");
const bus = createBus({ transport: memory() });
const group = bus.group("orders");

// Publishing takes the schema's input.
expectTypeOf<InputOf<typeof Ticket>>().toEqualTypeOf<{ id: string; price?: number | undefined; at: string | Date }>();
expectTypeOf(bus.publish(Ticket, { id: "t", at: "2030" })).resolves.toEqualTypeOf<{
  id: string;
  duplicate?: boolean;
}>();
bus.send(group, Count, { n: 1 }, { key: 7, delay: 5, metadata: { user: "u" } });
// @ts-expect-error: a wrong type
bus.publish(Ticket, { id: 1, at: "2030" });
// @ts-expect-error: a missing field
bus.publish(Count, {});
// @ts-expect-error: a misspelt field
bus.publish(Count, { n: 1, m: 2 });
// @ts-expect-error: a wider type must not widen the event's
bus.publish(Count, { n: 1 } as { n: number | string });
// @ts-expect-error: a type's name is not an event
bus.publish("count", { n: 1 });
// @ts-expect-error: wrong data in send
bus.send("orders", Count, { n: "1" });
// @ts-expect-error: an unknown option
bus.publish(Count, { n: 1 }, { after: 5 });

// Handlers get the schema's output, or what JSON leaves.
const chained = group
  .on(
    Ticket,
    (ticket, ctx) => {
      expectTypeOf(ticket).toEqualTypeOf<{ id: string; price: number; at: Date }>();
      expectTypeOf(ctx.data).toEqualTypeOf<DataOf<typeof Ticket>>();
      expectTypeOf(ctx.signal).toEqualTypeOf<AbortSignal>();
      // @ts-expect-error: wrong data in ctx.publish
      ctx.publish(Count, { n: "1" });
      // @ts-expect-error: wrong data in ctx.send
      ctx.send("audit", Count, ticket);
    },
    { filter: ({ data }) => data.price > 0, currentVersion: async (key) => key.length || null, firstVersion: 0 },
  )
  .on(Placed, (order) => {
    expectTypeOf(order).toEqualTypeOf<{
      id: string;
      placed: string;
      lines: { shipped?: string; count: number }[];
      customer: string;
      state: "open" | "paid";
    }>();
  })
  .on("ticket.*", (data) => expectTypeOf(data).toBeUnknown())
  .on(defineEvent("untyped"), (data) => expectTypeOf(data).toBeUnknown());
expectTypeOf(chained).toEqualTypeOf<Group>();
// @ts-expect-error: a handler of other data
group.on(Count, (data: { n: string }) => data);
// @ts-expect-error: a handler that needs more than the event has
group.on(Count, (data: { n: number; m: number }) => data);
// @ts-expect-error: a pattern promises no shape
group.on("count.*", (data: { n: number }) => data);

// @ts-expect-error: a key is a string or a number
defineEvent<Order>("a", { key: (order) => order.placed });
// @ts-expect-error: no such field
defineEvent("a", { schema: z.object({ id: z.string() }), key: (data) => data.name });
// @ts-expect-error: a version is a number
defineEvent<Order>("a", { version: (order) => order.id });

bus.group("legacy", {
  external: "legacy.>",
  decode: (message: JsMsg) => ({ type: message.subject, data: message.json() }),
  key: (event) => event.id,
  fallback: (_, ctx) => expectTypeOf(ctx.failure).toEqualTypeOf<Failure>(),
  retry: { delay: (attempt) => attempt * 100, when: (error) => error instanceof TypeError },
});
// @ts-expect-error: no such mode
bus.group("a", { ack: "never" });

interface PinoLogFn {
  <T extends object>(details: T, message?: string, ...args: unknown[]): void;
  (message: string, ...args: unknown[]): void;
}
declare const pino: Record<"trace" | "info" | "warn" | "error", PinoLogFn> & { level: string };
createBus({ transport: memory(), logger: pino });
createBus({ transport: memory(), logger: console, hooks: { onError: (error, event) => [error.code, event?.id] } });
createBus({ transport: memory(), middleware: { handle: (ctx, next) => ctx.attempt > 0 && next() } });
// @ts-expect-error: the transport is required
createBus({});
