import { LanebusError } from "../errors.ts";
import { anEvent, type EventDefinition } from "../event/define.ts";
import { checkName } from "../event/names.ts";
import { Calendar } from "../schedules/calendar.ts";
import { type Missed, Schedule, type ScheduleSettings } from "../schedules/schedule.ts";
import { aFunction, checkOptions, checkValue, oneOf, type Rules, someText } from "../support/options.ts";
import type { Storage } from "./storage.ts";

export interface ScheduleOptions {
  /** Five fields, or six with the seconds first. */
  cron: string;
  /** An IANA name, such as "Europe/Berlin". Default "UTC". */
  timezone?: string;
  /** Of the ticks that no instance published in time: the latest goes out, none, or all. Default "once". */
  missed?: Missed;
}

export interface ScheduleSummary {
  name: string;
  cron: string;
  timezone: string;
  /** The latest tick that was published, in ISO 8601. */
  last: string | undefined;
  /** In the past while no instance runs the schedule. */
  next: string;
}

const RULES: Rules<ScheduleOptions> = { cron: someText, timezone: someText, missed: oneOf("once", "skip", "all") };

type Wiring = Pick<ScheduleSettings, "clock" | "publish" | "report">;

/** The schedules that a bus defines, and those that its store has. */
export class Schedules {
  readonly #storage: Storage;
  readonly #wiring: Wiring;
  readonly #defined = new Map<string, Schedule>();

  constructor(storage: Storage, wiring: Wiring) {
    this.#storage = storage;
    this.#wiring = wiring;
  }

  define(name: string, options: ScheduleOptions, event: EventDefinition, data: ScheduleSettings["data"]): void {
    const owner = `schedule("${name}")`;
    checkName("schedule name", name);
    checkOptions(owner, options, RULES);
    checkValue(`"cron" of ${owner}`, options.cron, RULES.cron);
    checkValue(`The event of ${owner}`, event, anEvent);
    checkValue(`The last argument of ${owner}`, data, aFunction);
    if (this.#defined.has(name)) {
      throw new LanebusError("INVALID_STATE", `This bus has a schedule "${name}" already. Unschedule that one first.`);
    }
    const { cron, timezone = "UTC", missed = "once" } = options;
    const calendar = new Calendar(name, cron, timezone, this.#wiring.clock.now());
    const { session, nudge } = this.#storage;
    const schedule = new Schedule({ ...this.#wiring, name, calendar, missed, event, data, session, nudge });
    this.#defined.set(name, schedule);
    this.#storage.keep(schedule.upkeep);
  }

  async register(): Promise<void> {
    await Promise.all([...this.#defined.values()].map((schedule) => schedule.register()));
  }

  async remove(name: string): Promise<boolean> {
    checkName("schedule name", name);
    const schedule = this.#defined.get(name);
    if (schedule) this.#storage.drop(schedule.upkeep);
    await schedule?.end();
    this.#defined.delete(name);
    return this.#storage.session.schedules.remove(name);
  }

  async list(): Promise<ScheduleSummary[]> {
    const { schedules } = await this.#storage.session.schedules.read();
    const iso = (time: number): string => new Date(time).toISOString();
    return schedules
      .toSorted((a, b) => (a.name < b.name ? -1 : 1))
      .map(({ name, cron, timezone, last, next }) => ({
        name,
        cron,
        timezone,
        last: last === undefined ? undefined : iso(last),
        next: iso(next),
      }));
  }
}
