import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

/** From the URL of a source to that of its bundle. See `bundles.ts`. */
const BUNDLES: Record<string, string> = JSON.parse(process.env.LANEBUS_BUNDLES ?? "{}");

/** A program in a process of its own. Its argument is JSON, and so is each line that it reads or prints. */
export class Child<Report> implements AsyncDisposable {
  readonly reports: Report[] = [];
  stderr = "";
  /** The exit code or the signal, once all the output is in. */
  exit: number | string | undefined;
  readonly exited: Promise<void>;
  readonly #process: ChildProcessWithoutNullStreams;

  constructor(source: URL, argument: unknown, nodeFlags: string[] = []) {
    const program = new URL(BUNDLES[source.href] ?? source);
    const child = spawn(process.execPath, [
      ...nodeFlags,
      ...(program.pathname.endsWith(".ts") ? ["--import=tsx"] : []),
      fileURLToPath(program),
      JSON.stringify(argument),
    ]);
    const kill = () => child.kill("SIGKILL");
    this.#process = child;
    process.once("exit", kill);
    createInterface(child.stdout).on("line", (line) => this.reports.push(JSON.parse(line)));
    child.stderr.on("data", (chunk) => {
      this.stderr += chunk;
    });
    child.stdin.on("error", () => {});
    this.exited = once(child, "close").then(([code, signal]) => {
      process.off("exit", kill);
      this.exit = code ?? signal;
    });
  }

  tell(command: unknown) {
    this.#process.stdin.write(`${JSON.stringify(command)}\n`);
  }

  freeze() {
    this.#process.kill("SIGSTOP");
  }

  thaw() {
    this.#process.kill("SIGCONT");
  }

  kill() {
    this.#process.kill("SIGKILL");
    return this.exited;
  }

  [Symbol.asyncDispose]() {
    return this.kill();
  }
}
