import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Option, program } from "commander";
import { mutantOption, positive } from "../options.ts";
import { TRANSPORTS } from "../worker/plan.ts";
import { runTicketing, type Settings } from "./run.ts";

const FINDINGS_SHOWN = 10;

const settings = program
  .name("npm run chaos:ticketing --")
  .description("Sends orders through the ticketing example while its services are killed and its database crashes.")
  .addOption(
    new Option("--transport <name>", "the broker").choices([...TRANSPORTS, "eventstore"]).makeOptionMandatory(),
  )
  .option("--orders <number>", "how many are placed", positive, 10_000)
  .option("--kills <number>", "SIGKILLs of a service's process", positive, 9)
  .addOption(mutantOption)
  .parse()
  .opts<Settings>();

// Each child process is killed by an exit listener of its own.
process.setMaxListeners(0);
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit(1));
const folder = mkdtempSync(join(tmpdir(), "lanebus-ticketing-"));
process.once("exit", () => rmSync(folder, { recursive: true }));

const { findings, tally } = await runTicketing(settings, folder);
for (const [story, count] of [...tally].sort()) console.log(`${String(count).padStart(7)}  ${story || "nothing"}`);
for (const finding of findings.slice(0, FINDINGS_SHOWN)) console.log(finding);
const faults = `${settings.kills} kills and a database crash`;
const outcome = `${settings.orders} orders, ${faults}, ${Math.round(process.uptime())} s, ${findings.length} findings`;
console.log(`${findings.length > 0 ? "FAILED" : "PASSED"} on ${settings.transport}: ${outcome}`);
process.exit(findings.length > 0 ? 1 : 0);
