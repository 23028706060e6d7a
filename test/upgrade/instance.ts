// A service that publishes and consumes, on whichever lanebus is in `root`. It may use only the public API of 0.1.0.
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";
import pg from "pg";

export interface Plan {
  name: string;
  root: string;
  broker: string;
  namespace: string;
  /** With it, events go through the outbox, and the inbox guards a row for each in the table `handled`. */
  database?: string | undefined;
}

export interface Step {
  /** The name of the instance that published it. */
  from: string;
  key: string | null;
  n: number;
}

export interface Report extends Step {
  what: "published" | "handled" | "quiet";
  attempt: number;
  /** By the machine's monotonic clock, which all processes share. */
  at: number;
}

const KEYS = 12;

const { name, root, broker, namespace, database }: Plan = JSON.parse(process.argv[2] as string);
const load = (path: string) => import(pathToFileURL(`${root}/src/${path}`).href);
const { createBus, defineEvent }: typeof import("../../src/index.ts") = await load("index.ts");
const { fromUrl }: typeof import("../../src/url.ts") = await load("url.ts");
const { postgresStore }: typeof import("../../src/transports/postgres/index.ts") =
  await load("transports/postgres/index.ts");

const Stepped = defineEvent<Step>("stepped");
const pool = database === undefined ? undefined : new pg.Pool({ connectionString: database });
const store = pool && database !== broker ? postgresStore(pool) : undefined;
const bus = createBus({ transport: fromUrl(broker), store, namespace, service: "roll", partitions: 4 });

function say(what: Report["what"], step?: Step, attempt?: number) {
  console.log(JSON.stringify({ what, ...step, attempt, at: Number(process.hrtime.bigint() / 1000n) }));
}

async function handle(step: Step, attempt: number) {
  await sleep(2);
  if (attempt === 1 && step.n % 5 === 0) throw new Error("planned failure");
  say("handled", step, attempt);
}

const options = { retry: { delay: 100 }, breaker: false, concurrency: 8 };
if (pool) {
  bus.group("g", { ...options, inbox: true }).on(Stepped, async (step, { tx, attempt }) => {
    await tx.query("INSERT INTO handled (origin, key, n) VALUES ($1, $2, $3)", [step.from, step.key, step.n]);
    await handle(step, attempt);
  });
} else bus.group("g", options).on(Stepped, (step, { attempt }) => handle(step, attempt));

async function publishRound(round: number) {
  const keyed = Array.from({ length: KEYS }, (_, index) => ({ from: name, key: `${name} ${index}`, n: round }));
  const unkeyed = [1, 2, 3, 4].map((index) => ({ from: name, key: null, n: 4 * (round - 1) + index }));
  const steps = [...keyed, ...unkeyed];
  const tx = await pool?.connect();
  await tx?.query("BEGIN");
  await Promise.all(
    steps.map((step) => {
      const delay = step.key === null && step.n % 3 === 0 ? 300 : undefined;
      return bus.publish(Stepped, step, { key: step.key ?? undefined, delay, tx });
    }),
  );
  await tx?.query("COMMIT");
  tx?.release();
  for (const step of steps) say("published", step);
}

await bus.start();
let publishes = true;
const publishing = (async () => {
  for (let round = 1; publishes; round++) await Promise.all([publishRound(round), sleep(150)]);
  say("quiet");
})();

for await (const line of createInterface(process.stdin)) {
  publishes = false;
  if (JSON.parse(line) === "stop") break;
}
await publishing;
await bus.stop();
await pool?.end();
process.stdin.destroy();
