/** A publisher with its operator, or a consumer, with lanebus's default settings. */
import { appendFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { type Bus, type BusEvent, createBus, type LanebusError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { Fixes } from "../fixes.ts";
import { HistoryWriter, type Step } from "../history.ts";
import { defineSaga, SAGA } from "../saga.ts";
import { GROUPS } from "../traffic.ts";
import { transportTo } from "./connect.ts";
import { defineGroups } from "./consumer.ts";
import { Operator } from "./operator.ts";
import type { Command, Plan } from "./plan.ts";
import { Publisher } from "./publisher.ts";
import { storeAt, type WorkerStore } from "./store.ts";

const HEALTH_INTERVAL = 200;

const plan = JSON.parse(process.argv[2] as string) as Plan;
const history = new HistoryWriter(plan.history);
const fixes = new Fixes(plan.fixes);
const stopping = new AbortController();
let rate = 0;
let publisher: Publisher | undefined;
let operating: Promise<void> | undefined;

function log(text: string): void {
  appendFileSync(plan.log, `${history.now()} process ${plan.id}: ${text}\n`);
}

function onError({ message }: LanebusError, event?: BusEvent): void {
  if (!message.includes("Planned failure")) log(message);
  const group = GROUPS.findIndex(({ name }) => message.includes(`"${name}" is a suspect`));
  if (event && group >= 0) history.write("suspect", plan.id, [event.data as Step], group);
  if (message.includes(`"${SAGA}" is a suspect`)) history.write("suspect", plan.id, undefined, GROUPS.length);
}

/** `start()` fails while the broker is out of reach, and a supervisor would then run the service again. */
async function startBus(database: WorkerStore | undefined): Promise<Bus | undefined> {
  while (!stopping.signal.aborted) {
    const bus = createBus({
      transport: await transportTo(plan.transport, plan.urls),
      store: database?.store,
      hooks: { onError },
    });
    if (plan.role === "consumer") defineGroups(bus, history, fixes, plan.id);
    if (plan.role === "consumer" && database) defineSaga(bus, () => history.now());
    try {
      await bus.start();
      return bus;
    } catch (error) {
      log(`start() failed: ${error}`);
      await bus.stop();
      await sleep(500, stopping.signal);
    }
  }
  return undefined;
}

async function watchHealth(bus: Bus): Promise<void> {
  for (let wasOk = false; !stopping.signal.aborted; await sleep(HEALTH_INTERVAL, stopping.signal)) {
    const health = bus.health();
    if (health.ok === wasOk) continue;
    wasOk = health.ok;
    history.write(health.ok ? "healthy" : "unhealthy", plan.id);
    log(health.ok ? "healthy" : JSON.stringify(health));
  }
}

createInterface(process.stdin)
  .on("line", (line) => {
    const command = JSON.parse(line) as Command;
    if (command === "stop") {
      history.write("stop", plan.id);
      return stopping.abort();
    }
    if ("jam" in command) return publisher?.jam(command.jam);
    rate = command.rate;
    if (publisher) publisher.rate = rate;
  })
  .on("close", () => process.exit(1));
// After `stop()` the process must be able to exit by itself.
process.stdin.unref();

const database = plan.store === undefined ? undefined : await storeAt(plan.store);
const bus = await startBus(database);
if (bus && plan.role === "publisher") {
  publisher = new Publisher(bus, history, plan, database);
  publisher.rate = rate;
  operating = new Operator(bus, history, fixes, plan).run(stopping.signal, (error) => log(`operator: ${error}`));
}
if (bus) await Promise.all([watchHealth(bus), publisher?.run(stopping.signal)]);
await Promise.all([bus?.stop(), operating]);
// The pool is not lanebus's, and a dead link would keep its sockets open for ever.
if (plan.store?.startsWith("postgres")) process.exit();
