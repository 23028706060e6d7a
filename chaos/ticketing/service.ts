/** One instance of a service of the ticketing example. It prints its URL once it serves. */
import { startOrders } from "../../examples/ticketing/orders.ts";
import { startTickets } from "../../examples/ticketing/tickets.ts";
import { eventStore } from "../../src/transports/eventstore/index.ts";
import { transportTo } from "../worker/connect.ts";
import type { TransportName } from "../worker/plan.ts";

export interface ServicePlan {
  readonly name: "tickets" | "orders";
  readonly transport: TransportName;
  readonly urls: readonly string[];
  readonly databaseUrl: string;
  readonly eventStoreUrl: string | undefined;
  readonly expiry: number;
}

const { name, transport, urls, eventStoreUrl, ...rest } = JSON.parse(process.argv[2] as string) as ServicePlan;
process.stdin.resume().on("close", () => process.exit(1));
const { url } = await (name === "tickets" ? startTickets : startOrders)({
  ...rest,
  namespace: "default",
  transport: await transportTo(transport, urls),
  payments: eventStoreUrl === undefined ? undefined : eventStore(eventStoreUrl),
});
console.log(JSON.stringify(url));
