// Copies the library to dist/cjs as CommonJS, for Jest and any other loader that cannot require an ES module.

import { cpSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { build } from "esbuild";

const files = readdirSync("dist", { recursive: true }).filter((path) => !/^(cli|cjs)\b/.test(path));

await build({
  entryPoints: files.filter((path) => path.endsWith(".js")).map((path) => join("dist", path)),
  outbase: "dist",
  outdir: "dist/cjs",
  format: "cjs",
  platform: "node",
  // Jest has import() only behind a flag.
  supported: { "dynamic-import": false },
  // Only createRequire() is given it, and that takes a path too.
  define: { "import.meta.url": "__filename" },
});

for (const path of files.filter((each) => each.endsWith(".d.ts"))) cpSync(join("dist", path), join("dist/cjs", path));
// tsc leaves out what is JavaScript already.
for (const to of ["dist", "dist/cjs"]) cpSync("src/schedules/load-croner.cjs", join(to, "schedules/load-croner.cjs"));
writeFileSync("dist/cjs/package.json", `{ "type": "commonjs", "sideEffects": false }\n`);
