import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Option, program } from "commander";
import { mutantOption, positive } from "./options.ts";
import { explain, summaryOf } from "./report.ts";
import { run, type Settings } from "./run.ts";
import { TRANSPORTS } from "./worker/plan.ts";

const transports = new Option("--transport <name>", "the broker").choices(TRANSPORTS);
const settings = program
  .name("npm run chaos --")
  .description("Injects faults into publishers, consumers and a private broker, and judges what the handlers saw.")
  .addOption(transports.makeOptionMandatory())
  .option("--cluster", "three nodes, which lose their leader; on Redis, under Sentinel", false)
  .option("--outbox", "publish in transactions of PostgreSQL, or on SQLite of its own store", false)
  .option("--saga", "run a saga in the consumers, on a PostgreSQL store", false)
  .option("--seed <number>", "chooses the faults and the events", positive, 1)
  .option("--minutes <number>", "run at least this long", positive, 1)
  .option("--events <number>", "run until this many events are confirmed", positive, 0)
  .option("--faults <number>", "run until this many faults are injected", positive, 0)
  .option("--rate <number>", "events a second", positive, 5000)
  .addOption(mutantOption)
  .option("--keep-going", "do not stop at the first finding", false)
  .parse()
  .opts<Settings>();
if (settings.cluster && ["postgres", "sqlite"].includes(settings.transport))
  program.error("error: --cluster needs nats, rabbitmq or redis");

// Each child process is killed by an exit listener of its own.
process.setMaxListeners(0);
const interrupted = new AbortController();
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => interrupted.abort());

const folder = mkdtempSync(join(tmpdir(), "lanebus-chaos-"));
console.log(`Seed ${settings.seed}. The history and the log are in ${folder}`);
const result = await run(settings, folder, interrupted.signal, (round, soFar) =>
  console.log(`Round ${round}: ${summaryOf(soFar)}`),
);
const { findings } = result.checker;
const verdict = findings.length > 0 ? "FAILED" : interrupted.signal.aborted ? "INTERRUPTED" : "PASSED";
console.log(`Injected: ${[...result.saboteur.done].map(([kind, count]) => `${kind} ${count}`).join(", ")}`);
if (findings.length > 0) console.log(`\n${explain(findings, folder)}\n`);
console.log(`${verdict} with seed ${settings.seed}: ${summaryOf(result)}`);
if (verdict === "PASSED") rmSync(folder, { recursive: true });
else process.exitCode = 1;
