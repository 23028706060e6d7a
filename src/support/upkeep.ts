import type { LanebusError } from "../errors.ts";
import { Condition, ignore } from "./async.ts";
import { inEmptyContext } from "./async-context.ts";
import type { Clock } from "./clock.ts";
import { afterUnref, type Cancel } from "./time.ts";

const PAUSE_AFTER_FAULT = 1000;

export interface UpkeepSettings {
  readonly clock: Clock;
  /** The longest real time between rounds, for what other processes change. A test's clock does not count it out. */
  readonly poll: number;
  /** Gives the time until the next is due, by `clock`. */
  round(): Promise<number>;
  explain(error: unknown): LanebusError;
  /** Told of each fault that differs from the last. */
  report(fault: LanebusError): void;
}

/** Work that falls due at times which a store keeps. */
export class Upkeep {
  /** Why the last round failed. */
  fault: LanebusError | undefined;
  readonly #settings: UpkeepSettings;
  readonly #woken = new Condition();
  #hasStarted = false;
  #hasEnded = false;
  #isDue = false;
  #alarmAt = Infinity;
  #cancelAlarm: Cancel = ignore;

  constructor(settings: UpkeepSettings) {
    this.#settings = settings;
  }

  start(): void {
    if (this.#hasStarted) return;
    this.#hasStarted = true;
    inEmptyContext(() => void this.#run());
  }

  end(): void {
    this.#hasEnded = true;
    this.fault = undefined;
    this.#cancelAlarm();
    this.#woken.notify();
  }

  /** Has a round run in `ms`, unless one is planned sooner. */
  dueIn(ms: number): void {
    const { clock } = this.#settings;
    const at = clock.elapsed() + ms;
    if (this.#hasEnded || at >= this.#alarmAt) return;
    this.#cancelAlarm();
    this.#alarmAt = at;
    if (ms > 0) this.#cancelAlarm = clock.after(ms, this.#ring);
    else this.#ring();
  }

  readonly #ring = (): void => {
    this.#alarmAt = Infinity;
    this.#isDue = true;
    this.#woken.notify();
  };

  async #run(): Promise<void> {
    const { round, poll, explain, report } = this.#settings;
    while (!this.#hasEnded) {
      this.#isDue = false;
      try {
        this.dueIn(await round());
        this.fault = undefined;
      } catch (error) {
        if (this.#hasEnded) return;
        const fault = explain(error);
        if (fault.code !== this.fault?.code) report(fault);
        this.fault = fault;
        this.dueIn(PAUSE_AFTER_FAULT);
      }
      if (!this.#isDue && !this.#hasEnded) await this.#woken.waitAtMost(poll, afterUnref);
    }
  }
}
