import { cpSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { build } from "esbuild";
import { afterAll, beforeAll, expect, it } from "vitest";
import webpack from "webpack";
import type { Broker } from "../support/broker.ts";
import { launchNats } from "../support/nats-broker.ts";
import { launchPostgres } from "../support/postgres-broker.ts";
import { RedisServer } from "../support/redis-server.ts";
import { hasSqlite } from "../support/sqlite-folder.ts";
import { createApp, fixture, manifest, run, temp, tool } from "./packed.ts";

const BUNDLERS = {
  async esbuild(entry: string, folder: string) {
    const outfile = join(folder, "main.js");
    return await build({ entryPoints: [entry], outfile, bundle: true, minify: true, platform: "node" });
  },
  async webpack(entry: string, path: string) {
    const config = { entry, output: { path }, target: "node", mode: "production", optimization: { minimize: false } };
    const { errors, warnings } = (await promisify(webpack)(config)).toJson({
      all: false,
      errors: true,
      warnings: true,
    });
    // pg asks for its optional native half.
    return { errors, warnings: warnings.filter(({ message }) => !message.includes("pg-native")) };
  },
};

/** The tarball under what loads modules other than Node does by default. */
export function loaderCases() {
  let brokers: Broker[] = [];
  const urls = () => brokers.map(({ url }) => url);

  beforeAll(async () => {
    brokers = await Promise.all([launchPostgres(), launchNats()]);
  });
  afterAll(() => Promise.all(brokers.map((broker) => broker.dispose())));

  it("loads every entry point, and handles events, in stock Jest in a CommonJS project", async () => {
    const app = await createApp("jest", Object.keys(manifest.peerDependencies));
    cpSync(fixture("stock-jest.cjs"), join(app, "lanebus.test.js"));
    await using redis = await RedisServer.launch();
    writeFileSync(
      join(app, "urls.json"),
      JSON.stringify([...urls(), redis.url, ...(hasSqlite ? ["sqlite:bus.db"] : [])]),
    );
    const { numPassedTests } = JSON.parse(await run(app, tool("jest"), "--json"));
    expect(numPassedTests).toBe(Object.keys(manifest.exports).length + 6 + Number(hasSqlite));
  });

  it.each(["esbuild", "webpack"] as const)("is bundled by %s with only the chosen clients installed", async (name) => {
    const app = await createApp(name, ["pg", "@nats-io/transport-node", "@nats-io/jetstream"]);
    const deployed = join(temp, `${name}-deployed`);
    mkdirSync(deployed);
    cpSync(fixture("bundled.js"), join(app, "main.js"));
    expect(await BUNDLERS[name](join(app, "main.js"), deployed)).toMatchObject({ errors: [], warnings: [] });
    const output = await run(deployed, process.execPath, "main.js", ...urls());
    expect(output).toBe("PostgreSQL\nNATS\none copy\nUNSUPPORTED true\n");
  });

  it.each([
    { copies: 1, flags: [] },
    { copies: 2, flags: ["--no-experimental-require-module"] },
  ])("works when it is both imported and required, as $copies copies", async ({ copies, flags }) => {
    const app = await createApp(`copies-${copies}`, ["@opentelemetry"]);
    cpSync(fixture("two-copies.cjs"), join(app, "main.js"));
    const seen = JSON.parse(await run(app, process.execPath, ...flags, "main.js"));
    expect(seen).toEqual({ copies, attempts: 1, isPermanent: true, servers: ["broker", "broker"], traces: 1 });
  });
}
