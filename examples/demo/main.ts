import { parseArgs } from "node:util";
import { Run } from "./run.ts";
import { showcase } from "./showcase.ts";

const USAGE = `Usage: npm run demo [-- --url <broker URL>] [--ui [--port <port>]]

Three copies of an orders service and one audit service consume ticket events, while handlers fail at random and one
copy goes midway. One ticket is parked behind a dead letter, and freed by a replay.
Exits with 1 on any disorder, loss or stall.

  --url   A broker, such as nats://localhost:4222. Each copy is then a process, and one is killed. Default: memory://
  --ui    Runs a small shop instead, in one process, and serves its dashboard until Ctrl-C.
  --port  The dashboard's port. Default: 4747`;

const VIOLATIONS_SHOWN = 10;

function fail(error: unknown): void {
  console.error(`\nFAILED: ${error instanceof Error ? error.message : error}`);
  process.exitCode = 1;
}

/** The demo's events need not outlive a restart, so a stock Redis will do. */
function forDemo(url = "memory://"): string {
  return /^rediss?:/i.test(url) ? `${url}${url.includes("?") ? "&" : "?"}volatile=true` : url;
}

async function main(): Promise<void> {
  const { values } = parseArgs({
    options: {
      url: { type: "string" },
      ui: { type: "boolean" },
      port: { type: "string" },
      help: { type: "boolean", short: "h" },
    },
  });
  if (values.help) return console.log(USAGE);
  if (values.ui) {
    const stop = new AbortController();
    for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => stop.abort());
    return showcase(forDemo(values.url), values.port ? Number(values.port) : undefined, stop.signal);
  }

  const run = new Run(forDemo(values.url));
  for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => run.abort(`Stopped by ${signal}.`));
  try {
    const violations = await run.perform();
    if (violations.length === 0) console.log("\nOK: every ticket's prices were applied in order, and none was lost.");
    else fail([`${violations.length} problems`, ...violations.slice(0, VIOLATIONS_SHOWN)].join("\n  "));
  } catch (error) {
    fail(error);
  }
  await run.cleanUp();
}

await main().catch(fail);
