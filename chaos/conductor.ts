import { sleep } from "../src/support/time.ts";
import type { Checker } from "./checker/checker.ts";
import { PUBLISH_TIMEOUT, TAKEOVER_TIME } from "./checker/healing.ts";
import type { Saboteur, Scene } from "./faults.ts";
import { CONSUMERS, jamsOf, PUBLISHERS, stormOf } from "./schedule.ts";

/** The run goes on, in whole rounds, until it has had all three. */
export interface Minimums {
  readonly minutes: number;
  readonly events: number;
  readonly faults: number;
}

const LONGEST_STORM = 30_000;
const POLL_INTERVAL = 250;
/** How long a run may get no nearer to being whole before it is judged as it stands. */
const PATIENCE = PUBLISH_TIMEOUT + TAKEOVER_TIME;
/** Time to fill a window, and then for a key that is held up to count as stalled. */
const CALM_JAM_TIME = TAKEOVER_TIME + 4000;

/** Plays rounds: a storm of faults, a wait for them to heal, a rolling deploy in the calm, and one kill that is timed. */
export class Conductor {
  readonly #scene: Scene;
  readonly #saboteur: Saboteur;
  readonly #checker: Checker;

  constructor(scene: Scene, saboteur: Saboteur, checker: Checker) {
    this.#scene = scene;
    this.#saboteur = saboteur;
    this.#checker = checker;
  }

  /** Publishers come last, since events that are published before a group exists are not owed to it. */
  async assemble(): Promise<boolean> {
    const { fleet } = this.#scene;
    for (let slot = 0; slot < CONSUMERS; slot++) await fleet.spawn(PUBLISHERS + slot);
    if (!(await this.settle())) return false;
    for (let slot = 0; slot < PUBLISHERS; slot++) await fleet.spawn(slot);
    return this.settle();
  }

  /** False if a round did not heal. */
  async play(seed: number, { minutes, events, faults }: Minimums, onRound: (round: number) => void): Promise<boolean> {
    const { history } = this.#scene;
    const until = history.now() + minutes * 60_000;
    const length = events + faults > 0 ? LONGEST_STORM : Math.min(LONGEST_STORM, minutes * 60_000);
    for (let round = 1; ; round++) {
      await this.#storm(seed, round, length);
      if (!(await this.settle())) return false;
      history.write("calm");
      await this.#deploy(round);
      if (!(await this.settle())) return false;
      await this.#killOne(round);
      onRound(round);
      const hasCounts = this.#checker.counts.confirmed >= events && this.#saboteur.faults >= faults;
      if (hasCounts && history.now() >= until) return true;
    }
  }

  /** Waits until all that was published so far is handled and every process is well. False if that stops coming nearer. */
  async settle(): Promise<boolean> {
    const { history, over } = this.#scene;
    // A little into the future, so that every publisher has to get something through.
    const upTo = history.now() + 2 * POLL_INTERVAL;
    await sleep(4 * POLL_INTERVAL, over);
    let least = Infinity;
    for (let nearerAt = history.now(); !over.aborted; await sleep(POLL_INTERVAL, over)) {
      const left = this.#checker.outstanding(upTo);
      if (left === 0) return true;
      if (left < least) [least, nearerAt] = [left, history.now()];
      else if (history.now() - Math.max(nearerAt, ...this.#checker.progress.probations) > PATIENCE) break;
    }
    return false;
  }

  async #storm(seed: number, round: number, length: number): Promise<void> {
    const faults = stormOf(seed, round, length).map(async (fault) => {
      await sleep(fault.at, this.#scene.over);
      await this.#saboteur.inflict(fault);
    });
    const jams = jamsOf(seed, round, length).map(async ({ at, slot, ...jam }) => {
      await sleep(at, this.#scene.over);
      this.#scene.fleet.at(slot)?.tell({ jam });
    });
    await Promise.all([...faults, ...jams]);
  }

  async #deploy(round: number): Promise<void> {
    const { fleet, over } = this.#scene;
    const staying = fleet.at((round + 1) % PUBLISHERS);
    for (const how of ["fails", "hangs"] as const) staying?.tell({ jam: { how, lasts: CALM_JAM_TIME } });
    const change = (kind: "add" | "stop", slot: number, lasts: number): Promise<void> =>
      this.#saboteur.inflict({ kind, slot, lasts, lot: 0 });
    await Promise.all([
      change("add", 0, 2500),
      sleep(500, over).then(() => change("stop", round % PUBLISHERS, 0)),
      sleep(1200, over).then(() => change("stop", PUBLISHERS + (round % CONSUMERS), 300)),
    ]);
  }

  async #killOne(round: number): Promise<void> {
    const { history, over } = this.#scene;
    await this.#saboteur.inflict({ kind: "kill", slot: PUBLISHERS + ((round + 1) % CONSUMERS), lasts: 0, lot: 0 });
    const until = history.now() + PATIENCE;
    do await sleep(2 * POLL_INTERVAL, over);
    while (this.#checker.progress.orphans > 0 && history.now() < until && !over.aborted);
  }
}
