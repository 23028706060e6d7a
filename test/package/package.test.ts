import { execFile } from "node:child_process";
import { cpSync, existsSync, mkdirSync, mkdtempSync, readdirSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { blocksOf, read, root } from "../docs/pages.ts";

const INSTALL_TIME = 300_000;
const NOT_COPIED = new Set([".git", ".scratch", "dist", "node_modules"]);
const manifest = JSON.parse(read("package.json"));
const tool = (name: string) => join(root, "node_modules/.bin", name);

const temp = mkdtempSync(join(tmpdir(), "lanebus-package-"));
const checkout = join(temp, "checkout");
const tarball = join(temp, `lanebus-${manifest.version}.tgz`);

// A git hook's variables would point git at the real repository, and NODE_PATH would lend the apps our packages.
const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !/^(GIT_|NODE_PATH$)/.test(name)));

async function run(cwd: string, program: string, ...args: string[]) {
  const { stdout } = await promisify(execFile)(program, args, { cwd, env, timeout: INSTALL_TIME }).catch((error) => {
    throw new Error(`${error.message}\n${error.stdout}`);
  });
  return stdout;
}

// Packing rebuilds dist/, which other test files are using, so all of this works on a copy.
beforeAll(async () => {
  cpSync(root, checkout, { recursive: true, filter: (path) => path === root || !NOT_COPIED.has(basename(path)) });
  await run(checkout, "git", "init", "--quiet");
  await run(checkout, "git", "add", "--all");
  const settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"];
  await run(checkout, "git", ...settings.flatMap((each) => ["-c", each]), "commit", "--message", "Copy");
  symlinkSync(join(root, "node_modules"), join(checkout, "node_modules"));
  await run(checkout, "npm", "pack", "--pack-destination", temp);
});
afterAll(() => rmSync(temp, { recursive: true, force: true }));

describe("the tarball", () => {
  it("passes publint", async () => {
    expect(await run(temp, tool("publint"), "run", tarball, "--strict")).toContain("All good");
  });

  it("has types that resolve for every export, also under TypeScript 5's default for CommonJS", async () => {
    const report = await run(temp, tool("attw"), tarball, "--ignore-rules", "cjs-resolves-to-esm");
    for (const path of Object.keys(manifest.exports)) expect(report).toContain(`"lanebus${path.slice(1)}"`);
  });
});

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

  it("names the packages that a NATS URL needs", async () => {
    const script = `try { require("lanebus/url").fromUrl("nats://127.0.0.1:1") } catch (e) { console.log(e.code, e.message) }`;
    expect(await node("--eval", script)).toMatch(
      /^UNSUPPORTED .*npm install @nats-io\/transport-node\S* @nats-io\/jetstream/,
    );
  });
});
