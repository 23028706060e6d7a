import { defineEvent } from "lanebus";
import { z } from "zod";

export const ticket = z.object({
  id: z.uuid(),
  title: z.string().min(1).max(200),
  price: z.int32().nonnegative(),
  version: z.int32(),
});

export type Ticket = z.infer<typeof ticket>;

const options = { schema: ticket, key: ({ id }: Ticket) => id, version: ({ version }: Ticket) => version };

export const TicketCreated = defineEvent("ticket.created", options);
export const TicketUpdated = defineEvent("ticket.updated", options);

const order = z.object({ orderId: z.uuid(), ticketId: z.uuid() });

export type Order = z.infer<typeof order>;

/** Orders compete for a ticket, so the ticket is the key: all that happens to one happens in turn. */
const ofTicket = { schema: order, key: ({ ticketId }: Order) => ticketId };

export const OrderPlaced = defineEvent("order.placed", ofTicket);
export const PaymentReceived = defineEvent("payment.received", ofTicket);

export const TicketReserved = defineEvent("ticket.reserved", ofTicket);
export const OrderPaid = defineEvent("order.paid", ofTicket);
export const OrderCancelled = defineEvent("order.cancelled", ofTicket);
export const RefundDue = defineEvent("refund.due", ofTicket);
