import { setMaxListeners } from "node:events";
import { appendFileSync } from "node:fs";
import { join } from "node:path";
import { type Bus, createBus } from "../src/index.ts";
import { PostgresServer } from "../test/support/postgres-server.ts";
import { bundleWorker, MUTANTS } from "./bundle.ts";
import { Checker } from "./checker/checker.ts";
import { Conductor, type Minimums } from "./conductor.ts";
import { Saboteur } from "./faults.ts";
import { Fleet } from "./fleet.ts";
import { HistoryReader, HistoryWriter, machineTime, type Step } from "./history.ts";
import { type Receipt, Stepped } from "./saga.ts";
import { alone, type Broker, launchBroker } from "./servers.ts";
import { GROUPS } from "./traffic.ts";
import { transportTo } from "./worker/connect.ts";
import { isFailure } from "./worker/operator.ts";
import type { TransportName } from "./worker/plan.ts";

export interface Settings extends Minimums {
  readonly transport: TransportName;
  readonly cluster: boolean;
  readonly outbox: boolean;
  readonly saga: boolean;
  readonly seed: number;
  readonly rate: number;
  readonly mutant: keyof typeof MUTANTS | undefined;
  readonly keepGoing: boolean;
}

export interface Result {
  readonly checker: Checker;
  readonly saboteur: Saboteur;
  readonly duration: number;
}

const TICK = 100;
/** Publishers slow down while this many seconds of their events wait, so that a slow machine can catch up. */
const BACKLOG_SECONDS = 4;

export const historyIn = (folder: string): string => join(folder, "history");
export const logIn = (folder: string): string => join(folder, "log");

/** Plays one run, with its files in `folder`. Unless `keepGoing`, the first finding ends it. */
export async function run(
  settings: Settings,
  folder: string,
  interrupted: AbortSignal,
  onRound: (round: number, soFar: Result) => void,
): Promise<Result> {
  const program = await bundleWorker(folder, settings.mutant && MUTANTS[settings.mutant]);
  const brokers = [await launchBroker(settings.transport, settings.cluster)];
  try {
    if ((settings.outbox || settings.saga) && settings.transport !== "sqlite")
      brokers.push(alone(await PostgresServer.launch()));
    return await runOn(brokers, program, settings, folder, interrupted, onRound);
  } finally {
    await Promise.all(brokers.flatMap(({ nodes }) => nodes.map((node) => node.dispose())));
  }
}

async function runOn(brokers: Broker[], program: URL, ...rest: Parameters<typeof run>): Promise<Result> {
  const [settings, folder, interrupted, onRound] = rest;
  const { transport, seed, rate, keepGoing, outbox, saga } = settings;
  const [{ nodes }, store] = brokers as [Broker, Broker?];
  const place = { path: historyIn(folder), origin: machineTime() };
  const history = new HistoryWriter(place);
  const reader = new HistoryReader(place.path);
  const log = (text: string): void => appendFileSync(logIn(folder), `${history.now()} ${text}\n`);
  const plan = { transport, seed, history: place, log: logIn(folder), fixes: join(folder, "fixes") };
  const database = (store?.nodes ?? nodes)[0];
  const databases = { publisher: outbox ? database : undefined, consumer: saga ? database : undefined };
  const fleet = new Fleet({ program, nodes, databases, history, plan, log });
  const failed = new AbortController();
  const scene = { fleet, brokers, history, log, over: AbortSignal.any([failed.signal, interrupted]) };
  setMaxListeners(0, scene.over);
  const checker = new Checker({ saga });
  const saboteur = new Saboteur(scene);
  const conductor = new Conductor(scene, saboteur, checker);
  const result = (): Result => ({ checker, saboteur, duration: history.now() });
  let publishing = true;
  const receipts: [id: string, receipt: Receipt][] = [];
  const urls = nodes.map(({ url }) => url);
  await using witness = createBus({
    transport: await transportTo(transport, urls),
    hooks: { onError: ({ message }) => log(`witness: ${message}`) },
  });
  if (saga) witness.group("witness").on(Stepped, (receipt, { id }) => receipts.push([id, receipt]));
  if (saga) await witness.start();

  const judge = (): void => {
    history.write("tick");
    for (const entry of reader.read()) checker.take(entry);
    // After the history, which has the publish of each receipt's event by now.
    for (const [id, receipt] of receipts.splice(0)) checker.steps?.heard(id, receipt);
    if (checker.findings.length > 0 && !keepGoing) failed.abort();
    fleet.rate = !publishing ? 0 : checker.progress.backlog > rate * BACKLOG_SECONDS ? rate / 10 : rate;
  };
  const ticking = setInterval(judge, TICK);
  try {
    const healed = (await conductor.assemble()) && (await conductor.play(seed, settings, (n) => onRound(n, result())));
    publishing = false;
    await conductor.settle();
    if (scene.over.aborted) return result();
    await recordDeadLetters(witness, history);
    history.write("end");
    judge();
    if (!healed) checker.findings.push({ rule: "stall", at: history.now(), message: "A round did not heal" });
    return result();
  } finally {
    clearInterval(ticking);
    await fleet.dispose();
    history.close();
    reader.close();
  }
}

async function recordDeadLetters(bus: Bus, history: HistoryWriter): Promise<void> {
  for (const [index, group] of GROUPS.entries()) {
    const page = (after?: string) => bus.deadLetters(group.name).list({ limit: 1000, after });
    for (let letters = await page(); letters.length > 0; letters = await page(letters.at(-1)?.id)) {
      const steps = letters.filter(isFailure).map(({ event }) => event.data as Step);
      history.write("dead-letter", 0, steps, index);
    }
  }
}
