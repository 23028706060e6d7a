/** Programs that tests start many times. A bundle starts in under a third of the time that tsx takes over the sources. */
import { mkdirSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { build, type Plugin } from "esbuild";
import type { TestProject } from "vitest/node";

const ROOT = fileURLToPath(new URL("../..", import.meta.url));
const PROGRAMS = [
  "test/eventstore/worker.ts",
  "test/scenarios/worker.ts",
  "test/store/bank-program.ts",
  "test/store/relay-program.ts",
];

/** `fromUrl` hides its import from bundlers. */
const followFromUrl: Plugin = {
  name: "follow fromUrl",
  setup(builder) {
    builder.onLoad({ filter: /src.url\.ts$/ }, ({ path }) => {
      const source = readFileSync(path, "utf8");
      const template = /const path = (`.+`);/.exec(source)?.[1];
      const contents = source.replace("/* @vite-ignore */ path", () => template ?? "path");
      if (!template || contents === source) throw new Error(`${path} no longer imports as this plugin expects.`);
      return { contents, loader: "ts" };
    });
  },
};

/** Vitest's global setup. The folder is in this checkout, so that the bundles find its packages. */
export async function setup(project: TestProject) {
  mkdirSync(join(ROOT, ".scratch"), { recursive: true });
  const folder = mkdtempSync(join(ROOT, ".scratch", "bundles-"));
  const bundle = async () => {
    await build({
      absWorkingDir: ROOT,
      entryPoints: PROGRAMS,
      outbase: ROOT,
      outdir: folder,
      bundle: true,
      // Each transport then loads its client only when it is chosen.
      splitting: true,
      packages: "external",
      platform: "node",
      format: "esm",
      target: "node20",
      banner: { js: "const require = process.getBuiltinModule('module').createRequire(import.meta.url);" },
      plugins: [followFromUrl],
    });
  };
  await bundle();
  project.onTestsRerun(bundle);
  const urlOf = (from: string, path: string) => pathToFileURL(join(from, path)).href;
  const pairs = PROGRAMS.map((path) => [urlOf(ROOT, path), urlOf(folder, path.replace(/\.ts$/, ".js"))]);
  process.env.LANEBUS_BUNDLES = JSON.stringify(Object.fromEntries(pairs));
  return () => rmSync(folder, { recursive: true, force: true });
}
