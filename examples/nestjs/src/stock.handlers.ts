import type { Context, DataOf, InTransaction } from "lanebus";
import { Group, On } from "lanebus/nestjs";
import { fromTypeOrm } from "lanebus/orm";
import { DataSource, type EntityManager, MoreThanOrEqual } from "typeorm";
import { Order, Stock } from "./entities";
import { OrderConfirmed, OrderPlaced, OrderRefused } from "./events";

type InboxContext = Context<unknown, EntityManager> & InTransaction<EntityManager>;

/** The inbox: taking from stock twice would be wrong, so a repeated event never reaches the handler. */
@Group("stock", (get) => ({ inbox: fromTypeOrm(get(DataSource)) }))
export class StockHandlers {
  @On(OrderPlaced)
  async reserve(order: DataOf<typeof OrderPlaced>, { tx, publish }: InboxContext): Promise<void> {
    const enough = { sku: order.sku, available: MoreThanOrEqual(order.quantity) };
    const { affected } = await tx.decrement(Stock, enough, "available", order.quantity);
    await publish(affected ? OrderConfirmed : OrderRefused, order);
    await tx.update(Order, order.id, { status: affected ? "confirmed" : "refused" });
  }
}
