import { afterAll, beforeAll, describe } from "vitest";
import { redis } from "../../src/transports/redis/index.ts";
import { itLeavesNothing } from "../scenarios/deletion.ts";
import { itConforms } from "../support/conformance.ts";
import { RedisServer, redisPath } from "../support/redis-server.ts";
import { describeWith } from "../support/requires.ts";

describeWith("redis-server", redisPath, "on Redis", () => {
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
});
