// Services that each have one durable queue, and hear every event. Run: AMQP_URL=amqp://localhost npx tsx <this file>
import { setTimeout as sleep } from "node:timers/promises";
import { type ServiceEvent, type ServiceOptions, startService } from "./service.ts";

if (!process.env.AMQP_URL) throw new Error("Set AMQP_URL, such as to amqp://localhost");
const place = { url: process.env.AMQP_URL, namespace: "service-bus-example" };
let handled = 0;

async function untilHandled(count: number): Promise<void> {
  while (handled < count) await sleep(20);
}

function start(name: string, copy: string, handles: ServiceOptions["handles"]) {
  return startService({
    ...place,
    name,
    handles,
    async handle({ name: event, metadata, content }, ack) {
      await sleep(100);
      console.log(`${copy} handled ${event} ${JSON.stringify(content)} from ${metadata.country}`);
      ack();
      handled++;
    },
  });
}

const opened = (id: number, country: string): ServiceEvent => ({
  name: "ACCOUNT_OPENED",
  metadata: { country },
  content: { id },
});
const startMailer = (copy: string) => start("mailer", copy, ({ name }) => name === "ACCOUNT_OPENED");
const startTax = () => start("tax", "tax", ({ metadata }) => metadata.country === "CA");

const accounts = await start("accounts", "accounts", () => false);
const mailers = [await startMailer("mailer-1"), await startMailer("mailer-2")];
let tax = await startTax();

console.log("Two mailers share the work, and tax takes only what is Canadian:");
await Promise.all([1, 2, 3, 4, 5, 6].map((id) => accounts.publish(opened(id, id === 1 ? "CA" : "US"))));
await untilHandled(7);

console.log("Tax is down:");
await tax.bus.stop();
await accounts.publish({ name: "ACCOUNT_CLOSED", metadata: { country: "CA" }, content: { id: 1 } });

console.log("Tax is back:");
tax = await startTax();
await untilHandled(8);

await Promise.all([tax, ...mailers].map(({ bus }) => bus.stop()));
// A real service keeps its queue.
for (const name of ["accounts", "mailer", "tax"]) await accounts.bus.deleteGroup(name);
await accounts.bus.stop();
