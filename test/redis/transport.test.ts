import { afterAll, beforeAll, describe } from "vitest";
import { redis } from "../../src/transports/redis/index.ts";
import { crashScenarios } from "../scenarios/crashes.ts";
import { itLeavesNothing } from "../scenarios/deletion.ts";
import { faultScenarios } from "../scenarios/faults.ts";
import { outageScenarios } from "../scenarios/outages.ts";
import { itConforms } from "../support/conformance.ts";
import { launchRedis } from "../support/redis-broker.ts";
import { RedisServer, redisPath } from "../support/redis-server.ts";
import { describeWith } from "../support/requires.ts";
import { connectionCases } from "./connection.ts";
import { externalCases } from "./external.ts";
import { failoverCases } from "./failover.ts";
import { storageCases } from "./storage.ts";
import { toolCases } from "./tools.ts";

// Each server is killed by an exit listener of its own.
process.setMaxListeners(0);

function conformance() {
  let server: RedisServer;
  beforeAll(async () => {
    server = await RedisServer.launch();
  });
  afterAll(() => server.dispose());

  describe("cases", () => itConforms(() => redis(server.url), { retains: true }));
  describe("afterwards", () =>
    itLeavesNothing(
      () => server.url,
      () => server.call<string[]>("KEYS", "*"),
      (namespace) => server.call("HDEL", `lanebus:{${namespace}}:records`, "group.g", "group.loose"),
    ));
}

// Most of these wait for leases, so they share one worker.
describeWith("redis-server", redisPath, "on Redis", () => {
  describe.concurrent("crashes", () => crashScenarios(launchRedis));
  describe.concurrent("faults", () => faultScenarios(launchRedis, { ackDeadline: 6000 }));
  describe.concurrent("outages", () => outageScenarios(launchRedis));
  describe.concurrent("conformance", () => describe("in turn", { concurrent: false }, conformance));
  describe.concurrent("tools", toolCases);
  describe.concurrent("failover", failoverCases);
  describe.concurrent("storage", storageCases);
  describe.concurrent("connecting", connectionCases);
  describe.concurrent("external streams", externalCases);
});
