// Some instances of a shop in one process, for on-call.test.ts. It is JavaScript so that it starts at once.
import { createBus, PermanentError, RetryableError } from "lanebus";
import { nats } from "lanebus/nats";

const { url, count, longName, longTypes } = JSON.parse(process.argv[2]);
const failed = new Set();

function failOnce(_, { id }) {
  if (failed.has(id)) return;
  failed.add(id);
  throw new PermanentError("card declined");
}

for (let copy = 0; copy < count; copy++) {
  const bus = createBus({ transport: nats(url), partitions: 3, service: "shop", hooks: { onError() {} } });
  const locked = () => Promise.reject(new RetryableError("row is locked", { delay: 3_600_000 }));
  bus.group(longName).on("ticket.updated", locked);
  bus.group("billing").on("ticket.*", (_, { key }) => key === "t7" && new Promise(() => {}));
  bus.group("orders").on("ticket.updated", (data, ctx) => data.fails && failOnce(data, ctx));
  const refunds = bus.group("refunds", { parkKeys: false });
  for (const type of longTypes) refunds.on(type, failOnce);
  await bus.start();
}
console.log(JSON.stringify("started"));
