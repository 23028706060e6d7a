import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { build, type Plugin } from "esbuild";

export interface Patch {
  /** Under `src`. */
  readonly file: string;
  readonly find: string;
  readonly replace: string;
}

/** Broken builds, which show that the checker can fail. */
export const MUTANTS = {
  "lanes-off": {
    file: "consume/schedule/scheduler.ts",
    find: "this.#settings.ordered ? job.event.key : undefined",
    replace: "undefined",
  },
  // Retries still work, so only a crash shows it.
  "acks-first": {
    file: "consume/consumer.ts",
    find: "this.#attempts.add(attempt);",
    replace: "for (const job of jobs) job.route.claim.ack(job.delivery); this.#attempts.add(attempt);",
  },
  "parking-off": {
    file: "consume/park/parking.ts",
    find: "if (!lane || !settings.parkKeys) return false;",
    replace: "return false;",
  },
  // A jammed key fills its partition's window.
  "spill-off": { file: "consume/park/spill.ts", find: "parking.spill(lane);", replace: "" },
  // These two need a saga. Its events are not recorded, so only a crash shows the first.
  "steps-repeat": { file: "saga/step.ts", find: "timer ? undefined : event", replace: "undefined" },
  "timers-stay": { file: "saga/step.ts", find: "return CLEARED;", replace: ";" },
} as const satisfies Record<string, Patch>;

const inSource = (file: string): string => fileURLToPath(new URL(`../src/${file}`, import.meta.url));

function patching({ file, find, replace }: Patch): Plugin {
  const target = inSource(file);
  return {
    name: "mutant",
    setup(builder) {
      let applied = false;
      builder.onLoad({ filter: /\.ts$/ }, async ({ path }) => {
        const parts = path === target ? (await readFile(path, "utf8")).split(find) : [];
        if (parts.length !== 2) return undefined;
        applied = true;
        return { contents: parts.join(replace), loader: "ts" };
      });
      const text = `The mutant no longer applies: src/${file} must hold \`${find}\` exactly once.`;
      builder.onEnd(() => (applied ? undefined : { errors: [{ text }] }));
    },
  };
}

/** It finds its binary beside its own files, and the bundle lies far from them. */
const nativeClient: Plugin = {
  name: "better-sqlite3",
  setup(builder) {
    const path = inSource("../node_modules/better-sqlite3/lib/index.js");
    builder.onResolve({ filter: /^better-sqlite3$/ }, () => ({ path, external: true }));
  },
};

/** One file that holds the worker, lanebus and the clients, so that a process starts quickly. */
export async function bundleWorker(folder: string, patch?: Patch, program = "./worker/main.ts"): Promise<URL> {
  const outfile = join(folder, "worker.mjs");
  await build({
    entryPoints: [fileURLToPath(new URL(program, import.meta.url))],
    outfile,
    bundle: true,
    platform: "node",
    format: "esm",
    target: "node20",
    external: ["pg-native"],
    // The examples import the package, which need not be built.
    alias: { lanebus: inSource("index.ts"), "lanebus/postgres": inSource("transports/postgres/index.ts") },
    // The clients are CommonJS, and require Node's own modules.
    banner: { js: "const require = process.getBuiltinModule('module').createRequire(import.meta.url);" },
    plugins: patch ? [nativeClient, patching(patch)] : [nativeClient],
    logLevel: "silent",
  });
  return pathToFileURL(outfile);
}
