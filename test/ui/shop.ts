import { createBus, defineEvent } from "lanebus";
import { nats } from "lanebus/nats";
import { serveDashboard } from "lanebus/ui";
import { range, until } from "../../src/testing/conformance/rig.ts";
import { Child } from "../support/child.ts";
import { NatsServer } from "../support/nats-server.ts";

export const LONG_NAME = `warehouse_${"replenishment_".repeat(3)}planner_eu`;
export const LONG_TYPES = ["approved", "rejected"].map(
  (end) => `finance.refunds.customer_service.request.review.${end}`,
);
export const BIDI_KEY = "t\u202e321-cba";

/**
 * A shop in trouble on NATS: three instances in two other processes, and a dashboard in this one. Key t7 has three events. It
 * runs in "billing", retries in the group with the long name, is parked in "orders", and waits in "emails", which nobody runs.
 */
export async function openShop() {
  const server = await NatsServer.launch();
  const bus = createBus({ transport: nats(server.url), partitions: 3, hooks: { onError() {} } });
  bus.group("emails").on("ticket.updated", () => {});
  await bus.setup();
  const shop = { url: server.url, longName: LONG_NAME, longTypes: LONG_TYPES };
  const children = [2, 1].map((count) => new Child(new URL("instances.js", import.meta.url), { ...shop, count }));
  const dashboard = await serveDashboard(bus, { port: 0, title: "production" });
  const close = async () => {
    await Promise.all([dashboard.close(), bus.stop(), ...children.map((child) => child.kill())]);
    await server.dispose();
  };
  const publish = (type: string, key: string, data: unknown = {}) => bus.publish(defineEvent(type), data, { key });
  let groups = [];
  const untilGroups = (test: () => boolean) =>
    until(
      async () => {
        ({ groups } = await bus.stats());
        return test();
      },
      () => [groups, children.map(({ stderr }) => stderr)],
    );
  const fill = async () => {
    const isShared = ({ reports }) => reports.filter(({ partitions }) => partitions.length === 1).length === 3;
    await untilGroups(() => groups.filter(isShared).length === 4);
    for (const fails of [true, false, false]) await publish("ticket.updated", "t7", { fails });
    for (const key of [BIDI_KEY, ...range(8).map((n) => `seat-${n}`)]) await publish("ticket.updated", key);
    await Promise.all(range(60).map((n) => publish(LONG_TYPES[n % 2], `r${n}`, { lines: range(n % 10 ? 1 : 3000) })));
    await untilGroups(() => {
      const [billing, , orders, refunds, long] = groups;
      const total = ({ reports }, name: string) => reports.reduce((sum, report) => sum + report[name], 0);
      return (
        total(billing, "running") === 1 &&
        orders.parked.events === 2 &&
        refunds.dead === 60 &&
        total(long, "stuckCount") === 10
      );
    });
  };
  await fill().catch((error) => close().then(() => Promise.reject(error)));
  return { url: dashboard.url, brokerUrl: server.url, bus, publish, close };
}
