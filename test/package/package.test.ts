import { existsSync, mkdirSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { blocksOf, root } from "../docs/pages.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { redisPath } from "../support/redis-server.ts";
import { describeWith } from "../support/requires.ts";
import { loaderCases } from "./loaders.ts";
import { nestExampleCases } from "./nestjs-example.ts";
import { checkout, INSTALL_TIME, manifest, pack, run, tarball, temp, tool } from "./packed.ts";

beforeAll(pack);
afterAll(() => rmSync(temp, { recursive: true, force: true }));

describe("the tarball", () => {
  it("passes publint", async () => {
    expect(await run(temp, tool("publint"), "run", tarball, "--strict")).toContain("All good");
  });

  it("has types that resolve for every export, also under TypeScript 5's default for CommonJS", async () => {
    const report = await run(temp, tool("attw"), tarball);
    for (const path of Object.keys(manifest.exports)) expect(report).toContain(`"lanebus${path.slice(1)}"`);
  });

  it("gives Node and bundlers one copy of each entry point, and other loaders its CommonJS twin", () => {
    for (const entry of Object.values(manifest.exports).filter((each) => each !== "./package.json")) {
      const file = entry.default;
      const twin = file.replace("./dist/", "./dist/cjs/");
      const expected = { "module-sync": file, module: file, require: twin, default: file };
      expect(Object.entries(entry)).toEqual(Object.entries(expected));
    }
  });
});

describeWith(
  "postgres, nats-server or redis-server",
  postgresPath && natsServerPath && redisPath,
  "the tarball",
  loaderCases,
);

describeWith("postgres", postgresPath, "the NestJS example", nestExampleCases);

describe.each([
  { source: "tarball", spec: tarball },
  { source: "git", spec: `git+${pathToFileURL(checkout)}` },
])("installed in an empty folder from $source", ({ source, spec }) => {
  const app = join(temp, source);
  const node = (...args: string[]) => run(app, process.execPath, ...args);

  beforeAll(async () => {
    mkdirSync(app);
    writeFileSync(join(app, "package.json"), "{}");
    await run(app, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund", spec);
  }, INSTALL_TIME);

  it("brings no broker client, and none of the sources or tests", () => {
    const peers = Object.keys(manifest.peerDependencies);
    expect(peers.filter((peer) => existsSync(join(app, "node_modules", peer)))).toEqual([]);
    const shipped = readdirSync(join(app, "node_modules/lanebus"));
    expect(shipped).toEqual(expect.arrayContaining(["CHANGELOG.md", "LICENSE", "README.md", "dist", "docs"]));
    expect(shipped.filter((name) => ["src", "test", "bench"].includes(name))).toEqual([]);
  });

  it("compiles and runs the README's first example, which prints what the README says and exits", async () => {
    const [example, output] = blocksOf("README.md", "ts", "text");
    writeFileSync(join(app, "tickets.mts"), example?.code ?? "");
    const types = ["--types", "node", "--typeRoots", join(root, "node_modules/@types")];
    await run(app, tool("tsc"), "--strict", "--module", "nodenext", "--target", "es2023", ...types, "tickets.mts");
    expect(await node("tickets.mjs")).toBe(output?.code);
  });

  it("loads with require()", async () => {
    const names = `[require("lanebus").createBus, require("lanebus/url").fromUrl, require("lanebus/testing").conformanceCases]`;
    expect(await node("--print", `${names}.map((each) => typeof each).join()`)).toBe("function,function,function\n");
  });

  it("names the package that SQLite needs", async () => {
    const bus = `require("lanebus").createBus({ transport: require("lanebus/sqlite").sqlite("bus.db") })`;
    const script = `${bus}.start().catch((e) => console.log(e.code, e.message))`;
    expect(await node("--eval", script)).toMatch(/^UNSUPPORTED .*npm install better-sqlite3@/);
  });

  it("names the packages that a NATS URL needs", async () => {
    const script = `try { require("lanebus/url").fromUrl("nats://127.0.0.1:1") } catch (e) { console.log(e.code, e.message) }`;
    expect(await node("--eval", script)).toMatch(
      /^UNSUPPORTED .*npm install @nats-io\/transport-node\S* @nats-io\/jetstream/,
    );
  });
});
