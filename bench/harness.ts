/** What the benchmarks share: choosing what to run, and running it in a process of its own. */
import { type ChildProcess, fork } from "node:child_process";
import { cpus } from "node:os";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

export const inBench = (path: string) => fileURLToPath(new URL(path, import.meta.url));

export const machine = `${cpus().length} ${process.arch} cores, Node ${process.versions.node}`;

/** The names in a comma-separated option, or all that are known. */
export function choose<Name extends string>(option: string | undefined, known: readonly Name[]): Name[] {
  const chosen = (option?.split(",") ?? [...known]) as Name[];
  const unknown = chosen.find((name) => !known.includes(name));
  if (unknown !== undefined) throw new Error(`"${unknown}" is not one of: ${known.join(", ")}`);
  return chosen;
}

export function roundsOf(option: string) {
  if (!/^[1-9]\d*$/.test(option)) throw new Error(`--rounds must be a whole number from 1, not "${option}"`);
  return Number(option);
}

/** Gives the way to start `program` as plain JavaScript, since a TypeScript loader would add to its time and memory. */
export async function compile(program: string, profileFolder: string | undefined) {
  const outdir = inBench(`node_modules/.compiled/${program}`);
  await build({
    entryPoints: { main: inBench(program) },
    outdir,
    bundle: true,
    splitting: true,
    platform: "node",
    format: "esm",
    target: "node20",
    packages: "external",
    external: [inBench("../dist/*")],
  });
  const execArgv = profileFolder ? ["--cpu-prof", `--cpu-prof-dir=${profileFolder}`] : [];
  return (task: unknown, timeout: number, through: readonly string[] = []): ChildProcess => {
    const [execPath, ...rest] = [...through, process.execPath, ...execArgv];
    return fork(`${outdir}/main.js`, [JSON.stringify(task)], {
      execPath,
      execArgv: rest,
      timeout,
      serialization: "advanced",
      // Standard output is for the report alone.
      stdio: ["ignore", 2, 2, "ipc"],
    });
  };
}
