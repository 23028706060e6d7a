import type { HealthCheckService } from "@nestjs/terminus";
import { DataSource, type EntityManager } from "typeorm";
import { expectTypeOf } from "vitest";
import { type BatchContext, type Context, defineEvent, type InTransaction, memory } from "../../src/index.ts";
import { Group, type LanebusHealthIndicator, LanebusModule, On, OnBatch } from "../../src/nestjs/index.ts";
import { fromTypeOrm } from "../../src/orm/index.ts";

type Order = { id: string; total: number };
const Placed = defineEvent<Order>("placed");
const Dated = defineEvent<{ at: Date }>("dated");

@Group("orders", (get) => ({ inbox: fromTypeOrm(get(DataSource)) }))
export class Orders {
  @On(Placed, { filter: ({ data }) => expectTypeOf(data).toEqualTypeOf<Order>() })
  whole(_order: Order, _ctx: Context<Order>) {}

  @On(Placed)
  async part(_order: { id: string }, _ctx: Context) {}

  @On(Placed, { currentVersion: (_, { tx }: InTransaction<EntityManager>) => tx.count("orders") })
  inTransaction(_order: Order, _ctx: Context<Order, EntityManager> & InTransaction<EntityManager>) {}

  @On("*")
  anything(_data: unknown) {}

  @OnBatch(Placed)
  many(_orders: Order[], _batch: BatchContext<Order, EntityManager>) {}

  // @ts-expect-error: total is a number
  @On(Placed)
  wrong(_order: { total: string }) {}

  // @ts-expect-error: the event has no such field
  @On(Placed)
  more(_order: Order & { note: string }) {}

  // @ts-expect-error: a date arrives as a string
  @On(Dated)
  dated(_data: { at: Date }) {}

  // @ts-expect-error: a pattern says nothing of the data
  @On("order.*")
  guessed(_order: Order) {}

  // @ts-expect-error: a batch is an array
  @OnBatch(Placed)
  one(_order: Order) {}

  // @ts-expect-error: the second argument is the context
  @On(Placed)
  noContext(_order: Order, _ctx: string) {}
}

LanebusModule.forRootAsync({ useFactory: () => ({ transport: memory(), consume: false }) });
// @ts-expect-error: it needs a transport
LanebusModule.forRoot({ consume: false });

declare const health: HealthCheckService;
declare const indicator: LanebusHealthIndicator;
health.check([() => indicator.isHealthy("events")]);
