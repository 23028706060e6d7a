// Holds a ticket for one order at a time, until that is paid or expires.

import type { Bus } from "lanebus";
import {
  type Order,
  OrderCancelled,
  OrderPaid,
  OrderPlaced,
  PaymentReceived,
  RefundDue,
  TicketReserved,
} from "./events.ts";

export function defineReservations(bus: Bus, expiry: number): void {
  bus
    .saga<Order>("reservations")
    .on(OrderPlaced, async (order, ctx) => {
      if (ctx.state) return ctx.publish(OrderCancelled, order);
      ctx.state = order;
      ctx.setTimer("expiry", expiry);
      return ctx.publish(TicketReserved, order);
    })
    .on(PaymentReceived, async (order, ctx) => {
      if (ctx.state?.orderId !== order.orderId) return ctx.publish(RefundDue, order);
      // The state stays, since the ticket is sold.
      ctx.clearTimer("expiry");
      return ctx.publish(OrderPaid, order);
    })
    .onTimer("expiry", async (ctx) => {
      if (ctx.state) await ctx.publish(OrderCancelled, ctx.state);
      ctx.state = undefined;
    });
}
