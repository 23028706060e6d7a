import { randomUUID } from "node:crypto";
import { memory } from "../../dist/index.js";
import { type BrokerBench, type Contender, inLanes, type Payload } from "../contender.ts";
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

/** Only calls the handlers, in lanes. What it lacks of 51,200 a second is lost to Node's timers and to the last keys. */
const lanes: Contender = {
  name: "lanes",
  label: "limit: lanes over an array",
  workloads: ["ordered", "faulty"],
  async open() {
    const payloads: Payload[] = [];
    return {
      publish: async (payload) => payloads.push(payload),
      consume: async (handle) => void (await Promise.all(payloads.map(inLanes(handle)))),
      async close() {},
    };
  },
};

const transport = memory();

export default {
  launch: async () => ({ url: "memory://", dispose: async () => {} }),
  contenders: [lanebus(() => transport, ["ordered", "faulty", "flood", "idle"]), loop, lanes],
  targets: [{ workload: "flood", peer: "memory/loop", times: 1 / 3 }],
} satisfies BrokerBench;
