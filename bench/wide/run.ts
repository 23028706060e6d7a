/** lanebus alone, on inputs that each differ from a base case in one way. */
import type { ChildProcess } from "node:child_process";
import { parseArgs } from "node:util";
import { NatsServer } from "../../test/support/nats-server.ts";
import { PostgresServer } from "../../test/support/postgres-server.ts";
import { RabbitServer } from "../../test/support/rabbitmq-server.ts";
import { perSecond } from "../figures.ts";
import { choose, compile, roundsOf } from "../harness.ts";
import type { Task } from "./bus.ts";
import { cases } from "./cases.ts";
import type { Consumed } from "./consumer.ts";
import { judge, now } from "./history.ts";
import type { Published } from "./publisher.ts";
import { type Result, WideReport } from "./report.ts";

const PROCESS_TIME_LIMIT = 240_000;
const servers = { nats: NatsServer, rabbitmq: RabbitServer, postgres: PostgresServer };
type Broker = keyof typeof servers;

const { values: args } = parseArgs({
  options: {
    broker: { type: "string" },
    case: { type: "string" },
    rounds: { type: "string", default: "1" },
    profile: { type: "string" },
    help: { type: "boolean" },
  },
});

if (args.help) {
  console.log(`npm run bench:wide -- [options]; lists are separated by commas
  --broker   ${Object.keys(servers).join(", ")}
  --case     ${Object.keys(cases).join(", ")}
  --rounds   runs of each case, for medians (1)
  --profile  a folder for CPU profiles`);
  process.exit(0);
}

const chosenBrokers = choose(args.broker, Object.keys(servers) as Broker[]);
const chosenCases = choose(args.case, Object.keys(cases));
const rounds = roundsOf(args.rounds);
const startPublisher = await compile("wide/publisher.ts", args.profile);
const startConsumer = await compile("wide/consumer.ts", args.profile);

/** A process's last message, once it has ended well. */
function resultOf<Message>(child: ChildProcess) {
  return new Promise<Message>((resolve, reject) => {
    let last: Message;
    child.on("message", (message: Message) => {
      last = message;
    });
    child.once("close", (code) => (code === 0 ? resolve(last) : reject(new Error("A process failed or timed out"))));
  });
}

async function consume(task: Task) {
  const { instances, events, groups } = cases[task.name];
  const children = Array.from({ length: instances }, () => startConsumer(task, PROCESS_TIME_LIMIT));
  const handled = new Map<ChildProcess, number>();
  let [loaded, startedAt, ending] = [0, 0, false];
  const hear = (child: ChildProcess, message: unknown) => {
    if (message === "loaded" && ++loaded === instances) {
      startedAt = now();
      for (const each of children) each.send("start");
    }
    if (typeof message !== "number" || ending) return;
    ending = [...handled.set(child, message).values()].reduce((sum, count) => sum + count) >= events * groups;
    if (ending) for (const each of children) each.send("end");
  };
  for (const child of children) child.on("message", (message) => hear(child, message));
  try {
    const consumed = await Promise.all(children.map(resultOf<Consumed>));
    return { consumed, startedAt };
  } finally {
    for (const child of children) child.kill("SIGKILL");
  }
}

async function runCase(task: Task): Promise<Result> {
  const subject = cases[task.name];
  const published = await resultOf<Published>(startPublisher(task, PROCESS_TIME_LIMIT));
  // Delayed events must all be due, or the wait for them would be timed.
  await new Promise((resolve) => setTimeout(resolve, subject.delay ?? 0));
  const { consumed, startedAt } = await consume(task);
  return {
    published,
    rate: perSecond(subject.events * subject.groups, judge(subject, consumed) - startedAt),
    memory: Math.max(...consumed.map(({ memory }) => memory)),
    cpu: consumed.reduce((sum, { cpu }) => sum + cpu, 0) / (subject.events * subject.groups),
    repeats: consumed.reduce((sum, { repeats }) => sum + repeats, 0),
    idle: consumed[0].idle,
  };
}

const needsStore = (name: string) => cases[name].outbox || cases[name].inbox;
const report = new WideReport();

async function runBroker(broker: Broker) {
  const server = await servers[broker].launch();
  const store = broker === "postgres" || !chosenCases.some(needsStore) ? server : await PostgresServer.launch();
  try {
    for (const [number, name] of chosenCases.entries()) {
      const storeUrl = needsStore(name) ? store.url : undefined;
      const startedAt = now();
      const result = await runCase({ name, url: server.url, namespace: `wide${number}`, storeUrl }).catch(
        (error: Error) => error,
      );
      report.add(broker, name, result, now() - startedAt);
      if (result instanceof Error) process.exitCode = 1;
    }
  } finally {
    for (const each of new Set([server, store])) await each.dispose();
  }
}

for (let round = 1; round <= rounds; round++) {
  console.error(`Round ${round} of ${rounds}`);
  for (const broker of chosenBrokers) await runBroker(broker);
}
console.log(report.markdown(rounds));
