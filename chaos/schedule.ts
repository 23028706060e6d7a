/** The faults of a storm. They depend on the seed alone; what they interrupt depends on the machine. */
import { Random } from "./random.ts";
import type { Jam } from "./traffic.ts";

export const PUBLISHERS = 2;
export const CONSUMERS = 3;

/** Each kind of fault, with the range of its length in milliseconds. Leases last 5 to 9 s, so some outlast one. */
const LENGTHS = {
  kill: [0, 2000],
  freeze: [500, 10_000],
  stop: [0, 2000],
  add: [1000, 8000],
  cut: [0, 1],
  sever: [0, 1],
  swallow: [500, 8000],
  lag: [1000, 5000],
  hold: [500, 12_000],
  strand: [500, 4000],
  "restart-broker": [0, 2000],
  "kill-broker": [0, 2000],
} as const;

export type FaultKind = keyof typeof LENGTHS;

export interface Fault {
  /** From the start of the storm. */
  readonly at: number;
  readonly kind: FaultKind;
  /** The place of the process that it strikes: publishers first, then consumers. */
  readonly slot: number;
  readonly lasts: number;
  /** For any other choice. */
  readonly lot: number;
}

const OF_PROCESSES = ["kill", "kill", "kill", "freeze", "freeze", "stop", "add"] as const;
const OF_LINKS = ["cut", "sever", "swallow", "lag", "hold", "strand"] as const;

/** A fault or two every second, of which one strikes the broker. */
export function stormOf(seed: number, round: number, length: number): Fault[] {
  const random = new Random(seed, "storm", round);
  const draw = (at: number, kind: FaultKind): Fault => {
    const [shortest, longest] = LENGTHS[kind];
    const slot = random.between(0, PUBLISHERS + CONSUMERS);
    return { at, kind, slot, lasts: random.between(shortest, longest), lot: random.between(0, 1000) };
  };
  const faults = [
    draw(random.between(length / 3, length), random.pick(["restart-broker", "kill-broker", "kill-broker"])),
  ];
  for (let at = 0; at < length; at += random.between(100, 1250)) {
    faults.push(draw(at, random.pick([...OF_PROCESSES, ...OF_LINKS])));
  }
  return faults.sort((a, b) => a.at - b.at);
}

/** The keys that jam during a storm: one every few seconds. */
export function jamsOf(seed: number, round: number, length: number): (Jam & Pick<Fault, "at" | "slot">)[] {
  const random = new Random(seed, "jams", round);
  const jams = [];
  for (let at = 0; at < length; at += random.between(1000, 4000)) {
    const how = random.pick(["fails", "hangs", "crawls"] as const);
    jams.push({ at, slot: random.between(0, PUBLISHERS), how, lasts: random.between(2000, 8000) });
  }
  return jams;
}
