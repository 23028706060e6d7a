// Compiled by types.test.ts, and never run.
import { expectTypeOf } from "vitest";
import { z } from "zod";
import { type Bus, defineEvent, type OrmAdapter } from "../../src/index.ts";

declare const bus: Bus;
declare const orm: OrmAdapter<{ save(): void }>;
const Placed = defineEvent<{ id: string }>("placed");

const plain = bus.saga<{ total: number }>("plain").on(Placed, (order, ctx) => {
  expectTypeOf(order).toEqualTypeOf<{ id: string }>();
  expectTypeOf(ctx.key).toEqualTypeOf<string>();
  // @ts-expect-error: not the saga's state
  ctx.state = { total: "1" };
});
expectTypeOf(plain.get("a")).resolves.toEqualTypeOf<{ total: number } | undefined>();

bus.saga("both", { schema: z.object({ at: z.coerce.date() }), inbox: orm }).onTimer("t", (ctx) => {
  expectTypeOf(ctx.state).toEqualTypeOf<{ at: Date } | undefined>();
  ctx.tx.save();
});

// @ts-expect-error: a saga is always ordered
bus.saga("loose", { ordered: false });
// @ts-expect-error: not the event's data
bus.schedule("s", { cron: "@daily" }, Placed, () => ({ id: 1 }));
