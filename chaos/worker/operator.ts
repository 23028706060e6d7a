import type { Bus, DeadLetter } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import type { Fixes } from "../fixes.ts";
import type { HistoryWriter, Step } from "../history.ts";
import { Random } from "../random.ts";
import { GROUPS } from "../traffic.ts";
import type { Plan } from "./plan.ts";

/** Replays and drops dead letters. Each publisher has one, so they compete, and faults strike them in mid-call. */
export class Operator {
  readonly #bus: Bus;
  readonly #history: HistoryWriter;
  readonly #fixes: Fixes;
  readonly #id: number;
  readonly #random: Random;

  constructor(bus: Bus, history: HistoryWriter, fixes: Fixes, { id, seed }: Plan) {
    this.#bus = bus;
    this.#history = history;
    this.#fixes = fixes;
    this.#id = id;
    this.#random = new Random(seed, "operator", id);
  }

  /** What a failed call leaves is on the next list. */
  async run(stop: AbortSignal, onError: (error: unknown) => void): Promise<void> {
    while (!stop.aborted) {
      for (const group of GROUPS.keys()) await this.#clear(group, stop).catch(onError);
      await sleep(this.#random.between(200, 1500), stop);
    }
  }

  async #clear(group: number, signal: AbortSignal): Promise<void> {
    const store = this.#bus.deadLetters(GROUPS[group]?.name as string);
    const chosen = { replay: [] as DeadLetter[], drop: [] as DeadLetter[] };
    const listed = await store.list({ limit: 1000 });
    for (const letter of listed.filter(isFailure)) {
      const lot = this.#random.between(0, 8);
      // One in eight is replayed with its cause still there, and fails again.
      if (lot > 2) this.#fixes.add(stepOf(letter), group);
      chosen[lot < 2 ? "drop" : "replay"].push(letter);
    }
    for (const call of ["replay", "drop"] as const) {
      const letters = chosen[call];
      if (letters.length === 0 || signal.aborted) continue;
      this.#history.write(call, this.#id, letters.map(stepOf), group);
      await store[call](letters.map(idOf), { signal });
    }
    const late = listed.filter((letter) => !isFailure(letter));
    if (late.length > 0) await store.drop(late.map(idOf), { signal });
  }
}

/** A late replay is left out of the history. Its drop excuses nothing, so its event must still run in its place. */
export const isFailure = ({ reason }: DeadLetter): boolean => reason !== "late-replay";
const stepOf = ({ event }: DeadLetter): Step => event.data as Step;
const idOf = ({ id }: DeadLetter): string => id;
