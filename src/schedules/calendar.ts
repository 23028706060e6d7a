import { describe, messageOf } from "../support/describe.ts";
import { invalidOption } from "../support/options.ts";
import { loadCroner } from "./load-croner.cjs";

/** Five or six fields, or a nickname. The library also takes a year or a single date, after which a schedule would end. */
const SHAPE = /^\s*(@\w+|[^\s:]+(\s+[^\s:]+){4,5})\s*$/;

/** The ticks of a cron expression in a time zone, as epoch milliseconds. */
export class Calendar {
  readonly cron: string;
  readonly timezone: string;
  readonly #after: (time: Date) => Date | null;

  /** Throws unless it has a tick after `now`. */
  constructor(name: string, cron: string, timezone: string, now: number) {
    const { Cron } = loadCroner();
    this.cron = cron;
    this.timezone = timezone;
    try {
      if (!SHAPE.test(cron)) throw new Error("it must have five fields, or six with the seconds first");
      new Intl.DateTimeFormat("en", { timeZone: timezone });
      // By default a list, such as "0 2,14 * * *", would lose a tick in spring and double one in autumn.
      const pattern = new Cron(cron, { timezone, fixedTimeRule: "no-wildcard" });
      this.#after = (time) => pattern.nextRun(time);
      this.after(now);
    } catch (error) {
      throw invalidOption(
        `Schedule "${name}" cannot run at ${describe(cron)}: ${messageOf(error).replace(/\.$/, "")}.`,
      );
    }
  }

  after(time: number): number {
    const tick = this.#after(new Date(time))?.getTime();
    if (tick === undefined || tick <= time) throw new Error("no such time comes");
    return tick;
  }

  /** The last tick before `end`, or else `first`. It looks back from the end, since there may be millions in between. */
  lastBefore(end: number, first: number): number {
    let from = first;
    for (let span = 1000; end - span > first; span *= 2) {
      if (this.after(end - span) >= end) continue;
      from = end - span;
      break;
    }
    for (let tick = this.after(from); tick < end; tick = this.after(tick)) from = tick;
    return from;
  }
}
