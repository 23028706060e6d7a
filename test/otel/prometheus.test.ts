import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { diag } from "@opentelemetry/api";
import { PrometheusExporter } from "@opentelemetry/exporter-prometheus";
import { MeterProvider } from "@opentelemetry/sdk-metrics";
import { expect, it, onTestFinished, vi } from "vitest";
import { type Bus, createBus, PermanentError } from "../../src/index.ts";
import { observeStats } from "../../src/otel/index.ts";
import { createTestBus, memoryStore } from "../../src/testing/index.ts";
import { read } from "../docs/pages.ts";
import { Line } from "../engine/faulty-broker.ts";
import { fail, Keyed, publishSteps } from "../engine/rig.ts";

/** Gives a scrape over HTTP, as `name group` to value. */
async function exported(bus: Bus) {
  const exporter = new PrometheusExporter({ preventServerStart: true });
  const meterProvider = new MeterProvider({ readers: [exporter] });
  const server = createServer((request, response) => exporter.getMetricsRequestHandler(request, response));
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => meterProvider.shutdown().finally(() => server.close()));
  const stop = observeStats(bus, { meterProvider });
  const scrape = async () => {
    const text = await (await fetch(`http://127.0.0.1:${(server.address() as AddressInfo).port}/metrics`)).text();
    const samples = [...text.matchAll(/^(lanebus_\w+)\{(.*lanebus_namespace="default".*)\} (\S+)$/gm)];
    const groupOf = (labels = "") => /messaging_consumer_group_name="(.*?)"/.exec(labels)?.[1] ?? "";
    return Object.fromEntries(
      samples.map(([, name, labels, value]) => [`${name} ${groupOf(labels)}`.trim(), Number(value)]),
    );
  };
  return { scrape, stop };
}

async function troubledBus() {
  // Far from this host's clock, which no age may go by.
  const bus = createTestBus({ now: 0 });
  onTestFinished(() => bus.stop());
  bus.group("orders", { retry: { delay: 600_000 } }).on(Keyed, ({ key }) => {
    throw key === "parked" ? new PermanentError("no") : new Error("not yet");
  });
  const audit = bus.group("audit").on(Keyed, () => {});
  await bus.start();
  await audit.pause();
  await publishSteps(bus, ["parked", "stuck"], 3);
  await bus.clock.advance(90_000);
  return bus;
}

it("Prometheus's exporter serves each figure to alert on, and every one that the documented rules use", async () => {
  const bus = await troubledBus();
  const samples = await (await exported(bus)).scrape();
  expect(samples).toMatchObject({
    lanebus_stats_up: 1,
    "lanebus_group_backlog orders": 3,
    "lanebus_group_backlog_age orders": 90,
    "lanebus_group_dead_letters orders": 1,
    "lanebus_group_parked_keys orders": 1,
    "lanebus_group_parked_events orders": 2,
    "lanebus_group_stuck_keys orders": 1,
    "lanebus_group_stuck_age orders": 90,
    "lanebus_group_instances orders": 1,
    "lanebus_group_instances_idle orders": 0,
    "lanebus_group_breakers_open orders": 0,
    "lanebus_group_backlog audit": 6,
    "lanebus_group_backlog_age audit": 90,
    "lanebus_group_instances audit": 0,
    "lanebus_group_stuck_age audit": 0,
    lanebus_outbox_depth: 0,
    lanebus_outbox_age: 0,
    lanebus_outbox_refused: 0,
  });
  const used = read("docs/observability.md").match(/(?<=expr: .*)lanebus_(group|outbox|stats)\w+/g) ?? [];
  expect(used.length).toBeGreaterThan(5);
  expect(Object.keys(samples).map((name) => name.split(" ")[0])).toEqual(expect.arrayContaining(used));
});

it("serves no old figure for a group that is gone or in an outage, and reads nothing once it is stopped", async () => {
  const bus = await troubledBus();
  const { scrape, stop } = await exported(bus);
  const known = async () => Object.entries(await scrape()).filter(([, value]) => !Number.isNaN(value));
  const ofAudit = async () => (await known()).filter(([name]) => name.endsWith("audit"));
  expect(await ofAudit()).not.toEqual([]);
  await bus.deleteGroup("audit");
  expect(await ofAudit()).toEqual([]);
  const stats = vi.spyOn(bus, "stats").mockImplementation(async () => fail("The broker is down."));
  const warn = vi.spyOn(diag, "warn");
  expect(await known()).toEqual([["lanebus_stats_up", 0]]);
  expect(warn).toHaveBeenCalledWith(expect.stringContaining("The broker is down."));
  stop();
  await scrape();
  expect(stats).toHaveBeenCalledTimes(2);
});

it("serves the outbox's depth and age while the broker is down", async () => {
  const [line, store] = [new Line(), memoryStore()];
  await using bus = createBus({ transport: line, store, logger: { warn() {}, error() {} } });
  await bus.start();
  const { scrape } = await exported(bus);
  line.cut();
  await store.transaction((tx) => bus.publish(Keyed, { key: "a", n: 1 }, { tx }));
  await expect.poll(async () => (await scrape()).lanebus_outbox_age).toBeGreaterThan(0.05);
  expect(await scrape()).toMatchObject({ lanebus_stats_up: 0, lanebus_outbox_depth: 1 });
  line.mend();
});
