/** From `publish()` in one process to the handler in another. */
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { median } from "./figures.ts";
import { traffic } from "./traffic.ts";
import type { Workload } from "./workload.ts";

const [WARM_UP, COUNT, KEYS, INTERVAL] = [100, 200, 1000, 10];

/** The processes of one machine share this clock. */
const now = () => Number(process.hrtime.bigint()) / 1e6;

export const latencyApartWorkload: Workload = {
  unit: "ms",
  better: "lower",
  limit: 5,
  alone: true,
  async measure(run) {
    const client = await run.open(true);
    const consumer = run.startAssistant(0);
    await once(consumer, "message");
    const answer = once(consumer, "message");
    const sentAt: number[] = [];
    for (const payload of traffic(WARM_UP + COUNT, KEYS)) {
      await sleep(INTERVAL);
      sentAt.push(now());
      await client.publish(payload);
    }
    const [handledAt] = await answer;
    await once(consumer, "exit");
    return { value: median(sentAt.map((time, index) => handledAt[index] - time).slice(WARM_UP)) };
  },
  async assist(run) {
    const handledAt: number[] = [];
    let handled = 0;
    await (await run.open(true)).consume(({ index }) => {
      if (handledAt[index] === undefined) handled++;
      handledAt[index] ??= now();
    });
    process.send?.("ready");
    while (handled < WARM_UP + COUNT) await sleep(100);
    await new Promise((sent) => process.send?.(handledAt, sent));
  },
};
