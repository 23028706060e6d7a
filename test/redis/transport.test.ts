import { describe } from "vitest";
import { crashScenarios } from "../scenarios/crashes.ts";
import { faultScenarios } from "../scenarios/faults.ts";
import { outageScenarios } from "../scenarios/outages.ts";
import { launchRedis } from "../support/redis-broker.ts";
import { redisPath } from "../support/redis-server.ts";
import { describeWith } from "../support/requires.ts";
import { connectionCases } from "./connection.ts";
import { externalCases } from "./external.ts";
import { failoverCases } from "./failover.ts";
import { storageCases } from "./storage.ts";
import { toolCases } from "./tools.ts";

// Each server is killed by an exit listener of its own.
process.setMaxListeners(0);

// Most of these wait for leases, so they share one worker. Conformance has its own, or its work would make them lapse.
describeWith("redis-server", redisPath, "on Redis", () => {
  describe.concurrent("crashes", () => crashScenarios(launchRedis));
  describe.concurrent("faults", () => faultScenarios(launchRedis, { ackDeadline: 6000 }));
  describe.concurrent("outages", () => outageScenarios(launchRedis));
  describe.concurrent("tools", toolCases);
  describe.concurrent("failover", failoverCases);
  describe.concurrent("storage", storageCases);
  describe.concurrent("connecting", connectionCases);
  describe.concurrent("external streams", externalCases);
});
