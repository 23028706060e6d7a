/** Times the built `lanebus` command, from spawn to exit, and takes its peak memory. */
import { spawn } from "node:child_process";
import { once } from "node:events";
import { appendFileSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { type Bus, createBus, defineEvent, PermanentError } from "../dist/index.js";
import { fromUrl } from "../dist/url.js";
import { NatsServer } from "../test/support/nats-server.ts";
import { PostgresServer } from "../test/support/postgres-server.ts";
import { RabbitServer } from "../test/support/rabbitmq-server.ts";
import { firstPaint } from "./dashboard.ts";

const BINARY = fileURLToPath(new URL("../dist/cli/main.js", import.meta.url));
const PRINT_PEAK = "--import=data:text/javascript,process.on('exit',()=>console.error(process.resourceUsage().maxRSS))";
const SERVERS = { nats: NatsServer, postgres: PostgresServer, rabbitmq: RabbitServer };
const Updated = defineEvent<{ id: string }>("ticket.updated", { key: ({ id }) => id });

const ticket = (n: number, keys = 1000) => ({ id: `t${n % keys}`, n, text: "x".repeat(170) });
const row = (...cells: string[]) => console.log(`| ${cells.join(" | ")} |`);

async function run(args: string[], expected: RegExp) {
  const startedAt = performance.now();
  const child = spawn(process.execPath, args, { stdio: ["ignore", "pipe", "pipe"] });
  const [stdout, stderr] = await Promise.all([text(child.stdout), text(child.stderr), once(child, "close")]);
  if (child.exitCode !== 0 || !expected.test(stdout)) throw new Error(`${args.join(" ")}:\n${stdout}${stderr}`);
  return { ms: performance.now() - startedAt, stderr };
}

async function medianTime(args: string[], expected: RegExp, rounds = 5) {
  const times: number[] = [];
  while (times.length < rounds) times.push((await run(args, expected)).ms);
  return `${Math.round(times.sort((a, b) => a - b)[rounds >> 1] as number)} ms`;
}

async function timeAndPeak(args: string[], expected: RegExp) {
  const { ms, stderr } = await run([PRINT_PEAK, ...args], expected);
  return `${(ms / 1000).toFixed(1)} s, ${Math.round(Number(stderr) / 1024)} MiB`;
}

/** A namespace on one broker. */
class Place {
  readonly url: string;
  readonly namespace: string;

  constructor(url: string, namespace: string) {
    this.url = url;
    this.namespace = namespace;
  }

  command(...args: string[]) {
    return [BINARY, "--url", this.url, "--namespace", this.namespace, ...args];
  }

  async withBus(work: (bus: Bus) => Promise<unknown>) {
    const bus = createBus({ transport: fromUrl(this.url), namespace: this.namespace, hooks: { onError() {} } });
    await work(bus).finally(() => bus.stop());
  }

  create(groups: string[]) {
    return this.withBus(async (bus) => {
      for (const name of groups) bus.group(name).on(Updated, () => {});
      await bus.setup();
    });
  }

  publish(count: number, keys?: number) {
    return this.withBus(async (bus) => {
      for (let from = 0; from < count; from += 1000)
        await Promise.all(Array.from({ length: 1000 }, (_, n) => bus.publish(Updated, ticket(from + n, keys))));
    });
  }

  /** The groups really fail on the events, so that the letters and the checkpoints are what a service leaves. */
  failBacklog(groups: string[], count: number, parkKeys = false) {
    return this.withBus(async (bus) => {
      for (const name of groups)
        bus
          .group(name, { concurrency: 256, parkKeys })
          .on(Updated, () => Promise.reject(new PermanentError("No such ticket")));
      await bus.start();
      while (bus.health().groups.some(({ dead }) => dead < count)) await sleep(100);
    });
  }
}

const WORKLOADS: Record<string, (url: string, report: (what: string, figure: string) => void) => Promise<void>> = {
  async look(url, report) {
    const place = new Place(url, "look");
    const names = Array.from({ length: 100 }, (_, n) => `g${n}`);
    await place.create(names);
    await place.publish(1000);
    for (let from = 0; from < 100; from += 10) await place.failBacklog(names.slice(from, from + 10), 1000);
    await place.publish(1000);
    report("`groups`, of 100", await medianTime(place.command("groups"), /^g99 +1,000 +\S+ +1,000 /m));
    report(
      "`dead list`, first page",
      await medianTime(place.command("dead", "list", "g99"), /(No such ticket\n.*){50}/),
    );
    report("`ui`, first paint of 100 groups", await firstPaint(place.command("ui", "--port", "0", "--json"), 100));
  },

  async key(url, report) {
    const count = Number(values.keys);
    const size = count.toLocaleString("en");
    const place = new Place(url, "key");
    const command = place.command("key", `t${count - 1}`);
    await place.create(["g"]);
    report("`key`, empty group", await medianTime(command, /Nothing was found/, 3));
    await place.publish(count, count);
    report(`\`key\`, backlog of ${size}`, await medianTime(command, /1 event waiting|was not read/, 3));
    await place.failBacklog(["g"], count, true);
    report(`\`key\`, ${size} parked keys`, await medianTime(command, /State +Parked/, 3));
  },

  async replay(url, report) {
    for (const count of [10_000, 100_000]) {
      const place = new Place(url, `replay${count}`);
      await place.create(["g"]);
      await place.publish(count);
      await place.failBacklog(["g"], count);
      const command = place.command("dead", "replay", "g", "--all", "--json");
      report(
        `\`dead replay\`, ${count.toLocaleString("en")}`,
        await timeAndPeak(command, RegExp(`"replayed":${count},`)),
      );
    }
  },

  async publish(url, report) {
    const folder = mkdtempSync(join(tmpdir(), "lanebus-bench-"));
    const thousand = Array.from({ length: 1000 }, (_, n) => `${JSON.stringify(ticket(n))}\n`).join("");
    try {
      for (const count of [100_000, 1_000_000]) {
        const place = new Place(url, `publish${count}`);
        const file = join(folder, `${count}.jsonl`);
        for (let lines = 0; lines < count; lines += 1000) appendFileSync(file, thousand);
        await place.create(["g"]);
        const command = place.command("publish", Updated.type, "--file", file, "--key-field", "id", "--json");
        report(`\`publish\`, ${count.toLocaleString("en")} lines`, await timeAndPeak(command, RegExp(`:${count}}`)));
      }
    } finally {
      rmSync(folder, { recursive: true });
    }
  },
};

function choose<Value>(option: string | undefined, known: Record<string, Value>) {
  return (option?.split(",") ?? Object.keys(known)).map((name): [string, Value] => {
    if (!Object.hasOwn(known, name)) throw new Error(`"${name}" is not one of: ${Object.keys(known).join(", ")}`);
    return [name, known[name] as Value];
  });
}

const { values } = parseArgs({
  options: { broker: { type: "string" }, workload: { type: "string" }, keys: { type: "string", default: "100000" } },
});
const workloads = choose(values.workload, WORKLOADS);

row("Broker", "Command", "Figure");
row("---", "---", "---");
row("", "`node` with an empty program", await medianTime(["--eval", ""], /^$/, 11));
row("", "`--help`", await medianTime([BINARY, "--help"], /Usage/, 11));
for (const [broker, Server] of choose(values.broker, SERVERS)) {
  for (const [, workload] of workloads) {
    const server = await Server.launch();
    await workload(server.url, (what, figure) => row(broker, what, figure)).finally(() => server.dispose());
  }
}
