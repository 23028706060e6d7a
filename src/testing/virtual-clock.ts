import type { Clock } from "../index.ts";
import { DueQueue } from "../support/due-queue.ts";
import type { Cancel } from "../support/time.ts";

/** A clock that moves only when it is told to. */
export class VirtualClock implements Clock {
  readonly #start: number;
  readonly #timers = new DueQueue<{ action: (() => void) | undefined }>();
  #elapsed = 0;

  constructor(start: number) {
    this.#start = start;
  }

  now(): number {
    return this.#start + this.#elapsed;
  }

  elapsed(): number {
    return this.#elapsed;
  }

  after(ms: number, action: () => void): Cancel {
    const timer: { action: (() => void) | undefined } = { action };
    // Whole milliseconds, as with Node's timers.
    this.#timers.add(this.#elapsed + Math.max(0, Math.ceil(ms)), timer);
    return () => {
      timer.action = undefined;
    };
  }

  /** Moves to the next timers and fires them. With none due by `limit`, it moves there and gives false. */
  step(limit: number): boolean {
    while (this.#timers.nextDue <= limit) {
      this.#elapsed = this.#timers.nextDue;
      const due = this.#timers.takeDue(this.#elapsed);
      if (!due.some(({ action }) => action)) continue;
      for (const timer of due) timer.action?.();
      return true;
    }
    this.#elapsed = limit;
    return false;
  }
}
