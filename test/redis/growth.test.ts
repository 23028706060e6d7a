import { growthScenarios } from "../scenarios/growth.ts";
import { launchRedis } from "../support/redis-broker.ts";
import { redisPath } from "../support/redis-server.ts";
import { describeWith } from "../support/requires.ts";

describeWith("redis-server", redisPath, "growth on Redis", () =>
  growthScenarios(launchRedis, { reads: 1000, keys: 20_000, buses: 30 }),
);
