import { defineEvent } from "lanebus";
import { z } from "zod";

export const orderLine = z.object({ sku: z.string().min(1).max(100), quantity: z.int32().positive() });
const schema = orderLine.extend({ id: z.uuid() });

// Keyed by product, so that its orders take from its stock one at a time, first come first served.
export const OrderPlaced = defineEvent("order.placed", { schema, key: ({ sku }) => sku });
export const OrderConfirmed = defineEvent("order.confirmed", { schema, key: ({ id }) => id });
export const OrderRefused = defineEvent("order.refused", { schema, key: ({ id }) => id });
