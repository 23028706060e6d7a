/** Event Store is a source with no publish, so it has a workload of its own. Its figures are from the stand-in. */
import { fork } from "node:child_process";
import { once } from "node:events";
import { fileURLToPath } from "node:url";
import { createBus } from "../dist/index.js";
import { eventStore } from "../dist/transports/eventstore/index.js";
import { Writer } from "../test/eventstore/writer.ts";
import type { Handle, Payload } from "./contender.ts";
import { median } from "./figures.ts";
import { checked, traffic } from "./traffic.ts";

const GROUP = "bench";
const BACKLOGS = new Map([
  [1, 2000],
  [5, 5000],
  [100, 20_000],
]);

/** Starts to consume an existing subscription, and gives the way to stop. */
export type Subscriber = (
  place: { url: string; stream: string; group: string; concurrency: number },
  handle: Handle,
) => Promise<() => Promise<unknown>>;

export const lanebus: Subscriber = async ({ url, stream, group, concurrency }, handle) => {
  const bus = createBus({ transport: eventStore(url) });
  bus.group(group, { external: stream, concurrency }).on("*", (data) => handle(data as Payload));
  await bus.start();
  return () => bus.stop();
};

async function launch() {
  const program = fileURLToPath(new URL("../test/eventstore/stand-in/main.ts", import.meta.url));
  const server = fork(program, ["--anonymous"], { stdio: ["ignore", "pipe", "ignore", "ipc"] });
  const url = String(await once(server.stdout as NodeJS.ReadableStream, "data")).trim();
  const requests = async (): Promise<number> => (server.send("count") && (await once(server, "message")))[0];
  return { url, requests, dispose: () => server.kill() };
}

async function drain(server: Awaited<ReturnType<typeof launch>>, subscriber: Subscriber, run: Run) {
  const { stream, concurrency, count } = run;
  const group = `${GROUP}-${stream}`;
  const writer = new Writer(server.url);
  const events = Array.from(traffic(count, 1000), (data) => ({ eventType: "bench.event", data }));
  while (events.length > 0) await writer.append(stream, events.splice(0, 2000));
  await writer.subscribe(stream, group);
  const { handle, done } = checked(count, false);
  const [requestsBefore, startedAt] = [await server.requests(), performance.now()];
  const stop = await subscriber({ url: new URL(server.url).origin, stream, group, concurrency }, handle);
  await done;
  await stop();
  const rate = (count / (performance.now() - startedAt)) * 1000;
  const requests = ((await server.requests()) - requestsBefore) / count;
  const { outstandingMessagesCount, totalItemsProcessed } = await writer.info(stream, group);
  if (outstandingMessagesCount > 0 || totalItemsProcessed !== count) throw new Error("Not every event was acked once");
  return { rate, requests };
}

interface Run {
  stream: string;
  concurrency: number;
  count: number;
}

export async function benchEventStore(rounds: number, subscribers: Record<string, Subscriber> = { lanebus }) {
  const figures = new Map<string, { rate: number; requests: number }[]>();
  const server = await launch();
  let runs = 0;
  try {
    // Round 0 is short, and only warms up the server and each library.
    for (let round = 0; round <= rounds; round++) {
      for (const [concurrency, backlog] of BACKLOGS) {
        for (const [name, subscriber] of Object.entries(subscribers)) {
          const run = { stream: `s${runs++}`, concurrency, count: round === 0 ? 1000 : backlog };
          const figure = await drain(server, subscriber, run);
          const row = `${concurrency} | ${name}`;
          if (round > 0) figures.set(row, [...(figures.get(row) ?? []), figure]);
        }
      }
    }
  } finally {
    server.dispose();
  }
  console.log("\nEvent Store, from the stand-in");
  console.log("| Concurrency | Contender | Events/s | Range | Requests per event |\n|---|---|---|---|---|");
  for (const [row, list] of figures) {
    const rates = list.map(({ rate }) => Math.round(rate));
    const requests = median(list.map((figure) => figure.requests)).toFixed(3);
    console.log(`| ${row} | ${median(rates)} | ${Math.min(...rates)} to ${Math.max(...rates)} | ${requests} |`);
  }
}
