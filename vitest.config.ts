import { fileURLToPath } from "node:url";
import { defineConfig } from "vitest/config";
import { LongestFirst } from "./test/support/sequencer.ts";

/** They need no broker, no browser and no build. */
const FAST = [
  "test/{engine,memory,testing}/**/*.test.ts",
  "test/{nats,postgres,redis}/options.test.ts",
  "test/rabbitmq/{interruptions,letter-ids,parts}.test.ts",
  "test/docs/{links,reference}.test.ts",
  "test/otel/telemetry.test.ts",
  "test/store/statements.test.ts",
  "test/ui/figures.test.ts",
];

/** They mock no module and register nothing global, so they can share a process's loaded and compiled code. */
const BROKERS = ["test/{eventstore,formats,nats,postgres,rabbitmq,store}/*.test.ts", "test/redis/conformance.test.ts"];
/** One file, whose cases mostly wait for leases. */
const REDIS = ["test/redis/transport.test.ts"];
const SLOW = { globalSetup: "test/support/bundles.ts" };

const NEST = ["test/nestjs/*.test.ts"];
const NEST_12 = fileURLToPath(new URL("test/nestjs/v12/node_modules/@nestjs", import.meta.url));

export default defineConfig({
  // So that the example driver is tested with no build.
  resolve: { alias: { "lanebus/driver": fileURLToPath(new URL("src/driver.ts", import.meta.url)) } },
  test: {
    // Most tests wait on a broker rather than compute, so more of them run at once than there are cores.
    maxWorkers: 4,
    maxConcurrency: 4,
    // Only against a hang: beside the brokers' suites, a test that computes can take seven times as long as alone.
    testTimeout: 120_000,
    hookTimeout: 120_000,
    expect: { poll: { timeout: 30_000 } },
    sequence: { sequencer: LongestFirst },
    tags: [{ name: "policy", description: "A conformance case whose outcome does not depend on a server's version." }],
    projects: [
      // Loading the source again for each file would take a third of their time.
      { extends: true, test: { name: "fast", include: FAST, isolate: false } },
      { extends: true, test: { name: "nest-11", include: NEST, isolate: false } },
      {
        extends: true,
        resolve: { alias: { "@nestjs": NEST_12 } },
        test: { name: "nest-12", include: NEST, isolate: false },
      },
      {
        extends: true,
        test: {
          ...SLOW,
          name: "brokers",
          include: BROKERS,
          exclude: FAST,
          isolate: false,
          setupFiles: "test/support/between-files.ts",
        },
      },
      { extends: true, test: { ...SLOW, name: "redis", include: REDIS, maxConcurrency: 8 } },
      {
        extends: true,
        test: {
          ...SLOW,
          name: "slow",
          include: ["test/**/*.test.ts"],
          exclude: [...FAST, ...BROKERS, ...REDIS, ...NEST, "**/node_modules/**"],
        },
      },
    ],
  },
});
