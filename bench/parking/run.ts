/** Parks many keys, or many events behind one; kills the instance; and frees them in its successor. */
import type { ChildProcess } from "node:child_process";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { createBus } from "../../dist/index.js";
import { fromUrl } from "../../dist/url.js";
import { partitionOf } from "../../src/event/partition.ts";
import { NatsServer } from "../../test/support/nats-server.ts";
import { PostgresServer } from "../../test/support/postgres-server.ts";
import { RabbitServer } from "../../test/support/rabbitmq-server.ts";
import { choose, compile, machine } from "../harness.ts";
import type { Progress } from "./consumer.ts";

const TIME_LIMIT = 900_000;
const HEALTHY_KEYS = 200;
const servers = { nats: NatsServer, rabbitmq: RabbitServer, postgres: PostgresServer };

const { values: args } = parseArgs({
  options: {
    broker: { type: "string" },
    case: { type: "string" },
    scale: { type: "string", default: "1" },
    profile: { type: "string" },
  },
});
const scale = Number(args.scale);
const cases = { keys: { keys: 100_000 * scale, steps: 2 }, events: { keys: 1, steps: 1_000_000 * scale + 1 } };
const startConsumer = await compile("parking/consumer.ts", args.profile);

async function ask(child: ChildProcess, message: string): Promise<Progress> {
  child.send(message);
  return (await once(child, "message"))[0];
}

async function secondsUntil(isDone: () => Promise<boolean>, pause = 100, since = performance.now()) {
  while (!(await isDone())) {
    if (performance.now() - since > TIME_LIMIT) throw new Error("It did not finish");
    await sleep(pause);
  }
  return ((performance.now() - since) / 1000).toFixed(1);
}

async function runCase(url: string, namespace: keyof typeof cases) {
  const { keys, steps } = cases[namespace];
  await using operator = createBus({ transport: fromUrl(url), namespace });
  operator.group("g").on("step", () => {});
  await operator.setup();
  // Past the bus, so that the rate at which one key can be published is no part of this.
  const settings = { namespace, service: "bench", partitions: undefined, retention: undefined, report: console.error };
  const connection = await fromUrl(url).open(settings);
  let ids = 0;
  const publish = async (count: number, stepAt: (index: number) => [key: string, n: number]) => {
    for (let first = 0; first < count; first += 1000) {
      const events = Array.from({ length: Math.min(1000, count - first) }, (_, index) => {
        const [key, data] = stepAt(first + index);
        const token = String(ids++);
        const envelope = {
          specversion: "1.0",
          id: token,
          type: "step",
          source: "bench".repeat(20),
          partitionkey: key,
          data,
        };
        const address = { partition: partitionOf(key, connection.partitions), to: undefined, delay: undefined };
        return { ...address, type: "step", body: JSON.stringify(envelope), note: undefined, token };
      });
      const failure = (await connection.append(events)).find(Boolean);
      if (failure) throw failure;
    }
  };
  const join = async () => {
    const child = startConsumer({ url, namespace }, 4 * TIME_LIMIT);
    await once(child, "message");
    return child;
  };
  const group = async () => (await operator.stats()).groups[0];
  const megabytes = (bytes: number) => Math.round(bytes / 1e6);

  await publish(keys * steps, (index) => [`key-${index % keys}`, Math.floor(index / keys) + 1]);
  let child = await join();
  try {
    const parking = await secondsUntil(async () => (await group()).parked.events >= keys * (steps - 1), 1000);
    await sleep(1000);
    const { heap, peak } = await ask(child, "measure");
    const killedAt = performance.now();
    child.kill("SIGKILL");
    await publish(HEALTHY_KEYS, (index) => [`healthy-${index}`, 1]);
    child = await join();
    const takeover = await secondsUntil(async () => (await ask(child, "")).healthy >= HEALTHY_KEYS, 50, killedAt);
    await ask(child, "mend");
    const replayedAt = performance.now();
    await operator.deadLetters("g").replay("all");
    const freeing = await secondsUntil(async () => (await ask(child, "")).handled >= keys * steps, 100, replayedAt);
    const after = await ask(child, "");
    if (after.disorder > 0 || after.handled > keys * steps) throw new Error(`Out of order: ${JSON.stringify(after)}`);
    return [parking, megabytes(heap), megabytes(peak), takeover, freeing, megabytes(after.peak)];
  } finally {
    child.kill("SIGKILL");
    await connection.close();
  }
}

console.log(`${machine}

| Broker | Parked | Parking, s | Live heap, MB | Peak, MB | Takeover, s | Freeing, s | Peak then, MB |
| --- | --- | --- | --- | --- | --- | --- | --- |`);
for (const broker of choose(args.broker, Object.keys(servers) as (keyof typeof servers)[])) {
  const server = await servers[broker].launch();
  try {
    for (const name of choose(args.case, Object.keys(cases) as (keyof typeof cases)[]))
      console.log(`| ${[broker, name, ...(await runCase(server.url, name))].join(" | ")} |`);
  } finally {
    await server.dispose();
  }
}
