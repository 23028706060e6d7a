import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { sqlite } from "../../dist/transports/sqlite/index.js";
import type { BrokerBench, Contender } from "../contender.ts";
import { lanebus } from "../lanebus.ts";

const quiet = { debug() {}, info() {}, warn() {}, error: console.error };

/** Both contenders load the one build of better-sqlite3, which is in the root's node_modules. */
function plainjob(synchronous: "FULL" | "NORMAL", flood: number): Contender {
  return {
    name: `plainjob-${synchronous.toLowerCase()}`,
    label: `plainjob, synchronous = ${synchronous}`,
    workloads: ["flood"],
    backlogs: { flood },
    async open({ url, name }) {
      const { default: Database } = await import("better-sqlite3");
      const { better, defineQueue, defineWorker } = await import("plainjob");
      const database = new Database(`${url.slice("sqlite:".length)}-${name}`);
      const queue = defineQueue({ connection: better(database), logger: quiet });
      database.pragma(`synchronous = ${synchronous}`);
      let worker: ReturnType<typeof defineWorker> | undefined;
      return {
        publish: async (data) => queue.add("bench", data),
        publishMany: async (payloads) => queue.addMany("bench", payloads),
        async consume(handle) {
          // Its calls are synchronous, so with empty handlers more workers add nothing.
          worker = defineWorker("bench", (job) => handle(JSON.parse(job.data)), { queue, logger: quiet });
          void worker.start();
        },
        async close() {
          await worker?.stop();
          queue.close();
        },
      };
    },
  };
}

export default {
  async launch() {
    const folder = mkdtempSync(join(tmpdir(), "lanebus-sqlite-"));
    return { url: `sqlite:${join(folder, "bus.db")}`, dispose: async () => rmSync(folder, { recursive: true }) };
  },
  contenders: [
    lanebus(sqlite, [
      "ordered",
      "faulty",
      "flood",
      "latency",
      "keyed-latency",
      "latency-apart",
      "footprint",
      "footprint-x10",
      "idle",
    ]),
    plainjob("FULL", 5000),
    // Its default, with which a power cut can lose confirmed jobs.
    plainjob("NORMAL", 30_000),
  ],
  targets: [{ workload: "flood", peer: "sqlite/plainjob-full", times: 2 }],
} satisfies BrokerBench;
