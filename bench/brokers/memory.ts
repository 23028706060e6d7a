import { randomUUID } from "node:crypto";
import { memory } from "../../dist/index.js";
import type { BrokerBench, Contender } from "../contender.ts";
import { lanebus } from "../lanebus.ts";

/** Only builds, stringifies, parses and awaits the same envelopes. */
const loop: Contender = {
  name: "loop",
  label: "a plain loop",
  workloads: ["flood"],
  async open() {
    const bodies: string[] = [];
    return {
      async publish(data) {
        const time = new Date().toISOString();
        bodies.push(
          JSON.stringify({ specversion: "1.0", id: randomUUID(), type: "bench.event", source: "lanebus", time, data }),
        );
      },
      async consume(handle) {
        for (const body of bodies) await handle(JSON.parse(body).data);
      },
      async close() {},
    };
  },
};

const transport = memory();

export default {
  launch: async () => ({ url: "memory://", dispose: async () => {} }),
  contenders: [lanebus(() => transport, ["ordered", "faulty", "flood", "idle"]), loop],
  targets: [{ workload: "flood", peer: "memory/loop", times: 1 / 3 }],
} satisfies BrokerBench;
