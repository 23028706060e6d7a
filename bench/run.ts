import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { parseArgs } from "node:util";
import { BROKER_NAMES, type BrokerBench, type Contender, type WorkloadName } from "./contender.ts";
import { benchEventStore } from "./eventstore.ts";
import { format } from "./figures.ts";
import { choose, compile, machine, roundsOf } from "./harness.ts";
import type { Task } from "./measure.ts";
import { markdownOf, type Results, type Row } from "./report.ts";
import { grantTurns } from "./turns.ts";
import type { Figure } from "./workload.ts";
import { workloads } from "./workloads.ts";

const PROCESS_TIME_LIMIT = 180_000;
/** It takes no publishes, so it has a workload of its own, which runs unless others are chosen. */
const SOURCE = "eventstore";
const allBrokers = Object.keys(BROKER_NAMES);
const allWorkloads = Object.keys(workloads) as WorkloadName[];

const { values: args } = parseArgs({
  options: {
    broker: { type: "string" },
    workload: { type: "string" },
    only: { type: "string" },
    rounds: { type: "string", default: "3" },
    json: { type: "string" },
    profile: { type: "string" },
    help: { type: "boolean" },
  },
});

if (args.help) {
  console.log(`npm run bench -- [options]; lists are separated by commas
  --broker    ${allBrokers.join(", ")}, ${SOURCE}
  --workload  ${allWorkloads.join(", ")}
  --only      contenders, such as lanebus
  --rounds    runs of each contender, taken in turn (3)
  --json      a file for the results, which bench/chart.ts reads
  --profile   a folder for CPU profiles`);
  process.exit(0);
}

const chosenBrokers = choose(args.broker, [...allBrokers, SOURCE]);
const benches = new Map<string, BrokerBench>();
for (const broker of chosenBrokers.filter((name) => name !== SOURCE))
  benches.set(broker, (await import(`./brokers/${broker}.ts`)).default);
const chosenWorkloads = choose(args.workload, allWorkloads);
const names = new Set([...benches.values()].flatMap(({ contenders }) => contenders.map(({ name }) => name)));
const only = args.only && choose(args.only, [...names]);
const rounds = roundsOf(args.rounds);
const start = await compile("measure.ts", args.profile);

/** What one process measures. */
interface Job {
  readonly contender: Contender;
  readonly workloads: readonly WorkloadName[];
  readonly row: Row;
  readonly once: "working" | "waiting" | undefined;
}

const rows: Row[] = [];
const jobs: Job[] = [];
for (const [broker, { contenders }] of benches) {
  for (const contender of contenders.filter(({ name }) => !only || only.includes(name))) {
    const own = allWorkloads.filter((name) => chosenWorkloads.includes(name) && contender.workloads.includes(name));
    const row = { broker, name: contender.name, label: contender.label ?? contender.name, figures: {} };
    const together = own.filter((name) => !workloads[name].alone);
    if (own.length > 0) rows.push(row);
    if (together.length > 0) jobs.push({ contender, workloads: together, row, once: undefined });
    for (const name of own.filter((each) => workloads[each].alone))
      jobs.push({
        contender,
        workloads: [name],
        row,
        once: contender.runs === "once" ? "waiting" : workloads[name].once,
      });
  }
}

async function inChild(task: Task, { figures }: Row) {
  const child = start(task, PROCESS_TIME_LIMIT);
  let since = performance.now();
  grantTurns(child);
  child.on("message", ({ workload, figure }: { workload: WorkloadName; figure?: Figure }) => {
    if (!figure) return;
    figures[workload] = [...(figures[workload] ?? []), figure];
    const parts = figure.parts ? ` (${figure.parts.map(format).join(" / ")})` : "";
    const what = `${task.broker}/${task.contender}, ${workload} (${format((performance.now() - since) / 1000)} s)`;
    console.error(`  ${what}: ${format(figure.value)} ${workloads[workload].unit}${parts}`);
    since = performance.now();
  });
  const [code] = await once(child, "close");
  if (code !== 0) throw new Error(`${task.broker}/${task.contender} failed, or did not handle every event in time`);
}

async function runJob(job: Job, url: string) {
  const { row, workloads: chosen } = job;
  const task = { broker: row.broker, contender: row.name, workloads: chosen, url, name: `bench${jobs.indexOf(job)}` };
  if (chosen.some((name) => workloads[name].prepare)) await inChild({ ...task, step: "prepare" }, row);
  await inChild({ ...task, step: "measure" }, row);
}

/** Gives `work` the way to run each of the jobs, on brokers that are started for them. */
async function onFreshBrokers(chosen: readonly Job[], work: (run: (job: Job) => Promise<void>) => Promise<unknown>) {
  const servers = new Map<string, Awaited<ReturnType<BrokerBench["launch"]>>>();
  try {
    for (const [broker, { launch }] of benches) {
      if (chosen.some(({ row }) => row.broker === broker)) servers.set(broker, await launch());
    }
    await work((job) => runJob(job, servers.get(job.row.broker)?.url as string));
  } finally {
    for (const { dispose } of servers.values()) await dispose();
  }
}

/** Each round starts further down the list, so that none always has the broker first. */
function orderOf(broker: string, round: number) {
  const own = jobs.filter((job) => job.row.broker === broker && !job.once);
  const first = Math.floor((own.length * round) / rounds);
  const isLast = ({ contender }: Job) => Number(contender.runs === "last");
  return [...own.slice(first), ...own.slice(0, first)].sort((a, b) => isLast(a) - isLast(b));
}

const isInTurns = (job: Job) => workloads[job.workloads[0]].inTurns;

for (let round = 0; round < rounds; round++) {
  console.error(`Round ${round + 1} of ${rounds}`);
  for (const broker of benches.keys()) {
    const own = orderOf(broker, round);
    await onFreshBrokers(own, async (run) => {
      // These come first, since a broker goes on tidying up after a backlog.
      await Promise.all(own.filter(isInTurns).map(run));
      for (const job of own.filter((each) => !isInTurns(each))) await run(job);
    });
  }
}
const singles = jobs.filter((job) => job.once);
if (singles.length > 0) console.error("Once");
await onFreshBrokers(singles, async (run) => {
  await Promise.all(singles.filter((job) => job.once === "waiting").map(run));
  for (const job of singles.filter((each) => each.once === "working")) await run(job);
});

const results: Results = { machine, rounds, rows };
if (args.json) writeFileSync(args.json, `${JSON.stringify(results)}\n`);
if (rows.length > 0) console.log(markdownOf(results, benches));
if (chosenBrokers.includes(SOURCE) && !args.workload) await benchEventStore(rounds);
