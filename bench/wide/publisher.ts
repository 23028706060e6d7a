/** Creates a case's groups, and fills their backlog. */
import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { Pool } from "pg";
import { IN_FLIGHT, type Payload } from "../contender.ts";
import { peakMemory, perSecond, timed } from "../figures.ts";
import { busFor, eventOf, groupsOf, task } from "./bus.ts";
import { cases, eventsOf } from "./cases.ts";

export interface Published {
  readonly rate: number;
  readonly memory: number;
  readonly setupTime: number;
  /** With the outbox, where `rate` is the relay's. */
  readonly writeRate?: number;
  /** From the commit until the last row was relayed, in milliseconds. */
  readonly lastWait?: number;
}

const MAX_BYTES_IN_FLIGHT = 16_000_000;
/** What a payload takes beside its text. */
const OVERHEAD = 55;

const subject = cases[task.name];
const event = await eventOf(subject);
const { bus, pool } = await busFor(subject);
// Random, so that a broker which compresses gains little.
const text = randomBytes(subject.bytes).toString("base64").slice(OVERHEAD, subject.bytes);

function* payloads(): Generator<Payload> {
  const run: Payload[] = [];
  for (const { key, version, index } of eventsOf(subject)) {
    if (run.push({ key, version, index, text }) >= (subject.reversed ?? 1)) yield* run.splice(0).reverse();
  }
  yield* run.reverse();
}

async function publishAll(inFlight: number, options?: Parameters<typeof bus.publish>[2]) {
  const source = payloads();
  const worker = async () => {
    for (let next = source.next(); !next.done; next = source.next()) await bus.publish(event, next.value, options);
  };
  return perSecond(subject.events, await timed(() => Promise.all(Array.from({ length: inFlight }, worker))));
}

/** One transaction holds every row back, so that the relay is timed alone. */
async function throughOutbox(store: Pool) {
  const tx = await store.connect();
  await tx.query("BEGIN");
  const writeRate = await publishAll(1, { tx });
  const [{ last }] = (await tx.query("SELECT max(id) AS last FROM lanebus.outbox")).rows;
  await tx.query("COMMIT");
  const timeUntilGone = (which: string) =>
    timed(async () => {
      while ((await tx.query(`SELECT FROM lanebus.outbox WHERE ${which} LIMIT 1`)).rowCount) await sleep(20);
    });
  const lastWait = subject.lastPasses ? await timeUntilGone(`id = ${last}`) : undefined;
  const ms = (lastWait ?? 0) + (await timeUntilGone("true"));
  tx.release();
  return { rate: perSecond(subject.events, ms), writeRate, lastWait };
}

for (const group of groupsOf(bus, subject)) group.on(event, () => {});
const setupTime = await timed(() => bus.setup());
const inFlight = Math.min(IN_FLIGHT, Math.floor(MAX_BYTES_IN_FLIGHT / subject.bytes));
const rates = subject.outbox
  ? await throughOutbox(pool as Pool)
  : { rate: await publishAll(inFlight, subject.delay ? { delay: subject.delay } : undefined) };
const published: Published = { ...rates, setupTime, memory: peakMemory() };
await bus.stop();
process.send?.(published, () => process.exit(0));
