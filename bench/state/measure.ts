/** Takes one contender's figure, in a process of its own. */
import type { Payload } from "../contender.ts";
import { perSecond, timed } from "../figures.ts";
import { checked, publishAll, traffic } from "../traffic.ts";
import { CONTENDERS, type Name } from "./contenders.ts";
import { KEYS } from "./counters.ts";

const { events, open } = CONTENDERS[JSON.parse(process.argv[2]) as Name];
const expected = new Map<string, number>();
let onApplied: (payload: Payload) => unknown;
process.once("SIGTERM", () => process.exit(1));
const counters = await open((payload) => onApplied(payload));

function apply(count: number) {
  const { handle, done } = checked(count, true);
  onApplied = handle;
  for (const { key } of traffic(count, KEYS)) expected.set(key, (expected.get(key) ?? 0) + 1);
  return timed(() => Promise.all([publishAll(counters, traffic(count, KEYS), true), done]));
}

await apply(events / 2);
const ms = await apply(events);
const counts = await Promise.all([...expected.keys()].map((key) => counters.read(key)));
await counters.close();
if (counts.join() !== [...expected.values()].join()) throw new Error("The stored counters are wrong");
process.send?.(perSecond(events, ms), () => process.exit(0));
