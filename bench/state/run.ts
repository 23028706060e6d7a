/** Each event adds one to its key's durable counter: in a saga, in Restate and in DBOS. */
import { once } from "node:events";
import { parseArgs } from "node:util";
import { format, markdownTable, median } from "../figures.ts";
import { choose, compile, machine, roundsOf } from "../harness.ts";
import { CONTENDERS, type Name } from "./contenders.ts";

const TIME_LIMIT = 120_000;
/** Restate's server asks GitHub for its latest release, and has no setting against that. So it gets loopback alone. */
const OFFLINE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"];
const isRestate = (name: Name) => name.startsWith("restate");

const { values: args } = parseArgs({
  options: { only: { type: "string" }, rounds: { type: "string", default: "3" }, profile: { type: "string" } },
});
const names = choose(args.only, Object.keys(CONTENDERS) as Name[]);
if (names.some(isRestate) && !("withResolvers" in Promise))
  throw new Error("Restate's SDK needs Node 22. Run this through scripts/current.");
const rounds = roundsOf(args.rounds);
const start = await compile("state/measure.ts", args.profile);
const rates = new Map(names.map((name) => [name, [] as number[]]));

for (let round = 0; round < rounds; round++) {
  const first = Math.floor((names.length * round) / rounds);
  for (const name of [...names.slice(first), ...names.slice(0, first)]) {
    const child = start(name, TIME_LIMIT, isRestate(name) ? OFFLINE : []).on("message", (rate: number) => {
      rates.get(name)?.push(rate);
      console.error(`  ${name}: ${format(rate)} events/s`);
    });
    if ((await once(child, "close"))[0] !== 0) throw new Error(`${name} failed, or did not apply every event in time`);
  }
}

const rateOf = (name: Name) => median(rates.get(name) as number[]);
const restate = Math.max(...names.filter(isRestate).map(rateOf));
const rows = names.map((name) => [
  CONTENDERS[name].label,
  format(rateOf(name)),
  restate > 0 ? format(rateOf(name) / restate) : "",
]);
console.log(`${machine}\n\n${markdownTable(["Contender", "Events/s", "Times the faster Restate"], rows)}`);
