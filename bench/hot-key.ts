/** Publishing to one key, against publishing to many. */
import { perSecond, timed } from "./figures.ts";
import { publishAll, traffic } from "./traffic.ts";
import type { Workload } from "./workload.ts";

const KEYS = 1000;
const SPREAD_EVENTS = 50_000;
const HOT_EVENTS = 10_000;

export const hotKeyWorkload: Workload = {
  unit: "events/s",
  parts: "over 1,000 keys",
  better: "higher",
  async measure(run) {
    const client = await run.open(true);
    const rateOf = async (count: number, keys: number) =>
      perSecond(count, await timed(() => publishAll(client, traffic(count, keys))));
    for (const keys of [KEYS, 1]) await rateOf(HOT_EVENTS / 5, keys);
    const spread = await rateOf(SPREAD_EVENTS, KEYS);
    return { value: await rateOf(HOT_EVENTS, 1), parts: [spread] };
  },
};
