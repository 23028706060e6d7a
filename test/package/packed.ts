import { execFile } from "node:child_process";
import { cpSync, mkdirSync, mkdtempSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import { promisify } from "node:util";
import { read, root } from "../docs/pages.ts";

export const INSTALL_TIME = 300_000;
const NOT_COPIED = new Set([".git", ".scratch", "dist", "node_modules"]);

export const manifest = JSON.parse(read("package.json"));
export const tool = (name: string) => join(root, "node_modules/.bin", name);
export const fixture = (name: string) => join(root, "test/package/fixtures", name);

export const temp = mkdtempSync(join(tmpdir(), "lanebus-package-"));
export const checkout = join(temp, "checkout");
export const tarball = join(temp, `lanebus-${manifest.version}.tgz`);

// A git hook's variables would point git at the real repository, and NODE_PATH would lend the apps our packages.
export const env = Object.fromEntries(
  Object.entries(process.env).filter(([name]) => !/^(GIT_|NODE_PATH$|NODE_OPTIONS$)/.test(name)),
);

export async function run(cwd: string, program: string, ...args: string[]) {
  const { stdout } = await promisify(execFile)(program, args, { cwd, env, timeout: INSTALL_TIME }).catch((error) => {
    throw new Error(`${error.message}\n${error.stdout}`);
  });
  return stdout;
}

export function copySources(from: string, to: string) {
  cpSync(from, to, { recursive: true, filter: (path) => path === from || !NOT_COPIED.has(basename(path)) });
}

/** Packing rebuilds dist/, which other test files are using, so it works on a copy. */
export async function pack() {
  copySources(root, checkout);
  await run(checkout, "git", "init", "--quiet");
  await run(checkout, "git", "add", "--all");
  const settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"];
  await run(checkout, "git", ...settings.flatMap((each) => ["-c", each]), "commit", "--message", "Copy");
  symlinkSync(join(root, "node_modules"), join(checkout, "node_modules"));
  await run(checkout, "npm", "pack", "--pack-destination", temp);
}

/** A CommonJS project that has the tarball, and of this repository's packages only croner and the named ones. */
export async function createApp(name: string, packages: string[]) {
  const app = join(temp, name);
  const lanebus = join(app, "node_modules/lanebus");
  mkdirSync(lanebus, { recursive: true });
  writeFileSync(join(app, "package.json"), "{}");
  await run(lanebus, "tar", "-xzf", tarball, "--strip-components=1");
  for (const each of ["croner", ...packages]) {
    const link = join(app, "node_modules", each);
    mkdirSync(dirname(link), { recursive: true });
    symlinkSync(join(root, "node_modules", each), link);
  }
  return app;
}
