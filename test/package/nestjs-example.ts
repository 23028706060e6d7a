import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { beforeAll, expect, it, onTestFinished, vi } from "vitest";
import { read, root } from "../docs/pages.ts";
import { PostgresServer, sql } from "../support/postgres-server.ts";
import { copySources, createApp, env, manifest, run, tool } from "./packed.ts";

const PATIENCE = { timeout: 60_000 };
const { dependencies, devDependencies } = JSON.parse(read("examples/nestjs/package.json"));
const { lanebus: _, ...packages } = { ...dependencies, ...devDependencies };

/** examples/nestjs, as a user's project that has installed the tarball. */
export function nestExampleCases() {
  let app: string;

  beforeAll(async () => {
    app = await createApp("nestjs", Object.keys(packages));
    copySources(join(root, "examples/nestjs"), app);
    await run(app, tool("tsc"));
  });

  it("names the versions that it is tested with", () => {
    expect(manifest.devDependencies).toMatchObject(packages);
  });

  it("passes its Jest tests", async () => {
    expect(JSON.parse(await run(app, tool("jest"), "dist", "--json"))).toMatchObject({ numPassedTests: 5 });
  });

  it("sells no more than its stock on PostgreSQL, and stops on SIGTERM", async () => {
    const database = await PostgresServer.launch();
    onTestFinished(() => database.dispose());
    const settings = { ...env, DATABASE_URL: database.url, PORT: "0", NO_COLOR: "1" };
    const service = spawn(process.execPath, ["dist/main.js"], { cwd: app, env: settings });
    onTestFinished(() => void service.kill("SIGKILL"));
    let log = "";
    const note = (text: Buffer) => {
      log += text;
    };
    for (const stream of [service.stdout, service.stderr]) stream.on("data", note);
    await vi.waitFor(() => expect(log).toMatch(/Listening at \S+\n/), PATIENCE);
    const ask = (method: string, path: string, body?: object) =>
      fetch(`${/Listening at (\S+)/.exec(log)?.[1]}${path}`, {
        method,
        headers: { "content-type": "application/json" },
        body: JSON.stringify(body),
      });

    expect((await ask("GET", "/ready")).status).toBe(200);
    expect((await ask("POST", "/orders", { sku: "lamp", quantity: -1 })).status).toBe(400);
    await ask("PUT", "/stock/lamp", { available: 7 });
    await Promise.all(Array.from({ length: 5 }, () => ask("POST", "/orders", { sku: "lamp", quantity: 2 })));
    const statuses = async () =>
      (await sql(database.url, "SELECT status FROM orders ORDER BY 1")).map((row) => row.status);
    const expected = ["confirmed", "confirmed", "confirmed", "refused", "refused"];
    await vi.waitFor(async () => expect(await statuses()).toEqual(expected), PATIENCE);
    expect(await sql(database.url, "SELECT available FROM stock")).toEqual([{ available: 1 }]);

    service.kill("SIGTERM");
    expect(await once(service, "close")).toEqual([null, "SIGTERM"]);
    expect(log).not.toMatch(/ERROR|WARN/);
  });
}
