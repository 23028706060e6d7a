import type { PublishFn } from "../consume/settings.ts";
import { LanebusError } from "../errors.ts";
import type { EventDefinition } from "../event/define.ts";
import { HeldRows } from "../outbox/held-rows.ts";
import type { OutboxEntry, StoredSchedule, StoreSession } from "../port/store.ts";
import { type Awaitable, ignore, Mutex } from "../support/async.ts";
import type { Clock } from "../support/clock.ts";
import { explain } from "../support/describe.ts";
import { endsWithin } from "../support/time.ts";
import { newToken } from "../support/token.ts";
import { Upkeep } from "../support/upkeep.ts";
import { Calendar } from "./calendar.ts";

/** For a change that another instance makes, and for a step of either clock. */
const POLL = 5000;
/** A tick that is later than this is missed, though an instance was running. */
const LATE_LIMIT = 60_000;
/** An instance that starts just after a tick must leave it to the ones that were running. */
const START_MARGIN = 1000;
const TICKS_PER_COMMIT = 100;
const DATA_TIMEOUT = 30_000;

export type Missed = "once" | "skip" | "all";

export interface ScheduleSettings {
  readonly name: string;
  readonly calendar: Calendar;
  readonly missed: Missed;
  readonly event: EventDefinition;
  data(due: Date): Awaitable<unknown>;
  readonly session: StoreSession;
  readonly clock: Clock;
  readonly publish: PublishFn;
  /** Called when rows have gone into the outbox. */
  nudge(): void;
  report(fault: LanebusError): void;
}

/** One instance's part in a schedule. All race to move its record on, and the winner's commit holds the ticks' events. */
export class Schedule {
  readonly upkeep: Upkeep;
  readonly #settings: ScheduleSettings;
  readonly #registering = new Mutex();
  /** When this instance stored or found the schedule, by the store's clock. */
  #since: number | undefined;
  #hasEnded = false;

  constructor(settings: ScheduleSettings) {
    const { name, clock, report } = settings;
    const explainFault = (cause: unknown): LanebusError => {
      const code = cause instanceof LanebusError ? cause.code : "HANDLER_FAILED";
      return new LanebusError(code, `Schedule "${name}" cannot publish, and keeps trying: ${explain(cause)}`, {
        cause,
      });
    };
    this.#settings = settings;
    this.upkeep = new Upkeep({ clock, poll: POLL, round: () => this.#round(), explain: explainFault, report });
  }

  /** Stores this instance's expression, once: from then on it follows the stored one, which a deploy may change. */
  register(): Promise<void> {
    const { name, calendar, session } = this.#settings;
    const { cron, timezone } = calendar;
    return this.#registering.run(async () => {
      while (this.#since === undefined && !this.#hasEnded) {
        const { now, schedules } = await session.schedules.read(name);
        const [stored] = schedules;
        if (stored?.cron !== cron || stored.timezone !== timezone) {
          // A tick that the old expression owes stays owed.
          const next = stored && stored.next <= now ? stored.next : calendar.after(Math.max(now, stored?.last ?? 0));
          const changed = { name, cron, timezone, next, last: stored?.last, version: newToken() };
          if (!(await session.schedules.write(changed, stored?.version, []))) continue;
        }
        this.#since = now;
      }
    });
  }

  /** Once it resolves, this instance will not store the schedule again. */
  end(): Promise<void> {
    this.#hasEnded = true;
    this.upkeep.end();
    return this.#registering.run(ignore);
  }

  async #round(): Promise<number> {
    const { name, session, nudge } = this.#settings;
    await this.register();
    const { now, schedules } = await session.schedules.read(name);
    const [stored] = schedules;
    if (!stored) return Infinity;
    if (stored.next > now) return stored.next - now;
    const { ticks, next } = this.#plan(stored, now);
    const entries: OutboxEntry[] = [];
    const built: number[] = [];
    try {
      for (const tick of ticks) {
        entries.push(...(await this.#eventOf(tick)));
        built.push(tick);
      }
    } catch (error) {
      // Otherwise the earlier ticks go out, and the next round meets the fault again.
      if (built.length === 0) throw error;
    }
    const moved = { ...stored, next: ticks[built.length] ?? next, last: built.at(-1) ?? stored.last };
    if (await session.schedules.write({ ...moved, version: newToken() }, stored.version, entries)) nudge();
    return 0;
  }

  /** The ticks to publish now, and the one that follows them. */
  #plan({ name, cron, timezone, next: first }: StoredSchedule, now: number): { ticks: number[]; next: number } {
    const { calendar: own, missed } = this.#settings;
    const calendar = cron === own.cron && timezone === own.timezone ? own : new Calendar(name, cron, timezone, now);
    const missedBefore = Math.max(now - LATE_LIMIT, (this.#since ?? now) - START_MARGIN);
    let next = first;
    if (missed !== "all" && first < missedBefore) {
      next = missed === "once" ? calendar.lastBefore(missedBefore, first) : calendar.after(missedBefore - 1);
    }
    const ticks: number[] = [];
    for (; next <= now && ticks.length < TICKS_PER_COMMIT; next = calendar.after(next)) ticks.push(next);
    return { ticks, next };
  }

  async #eventOf(tick: number): Promise<OutboxEntry[]> {
    const { name, event, data, publish, session } = this.#settings;
    const refuse = (): Promise<never> =>
      Promise.reject(new LanebusError("INVALID_STATE", "A tick has no transaction."));
    const tx = { query: refuse };
    const held = new HeldRows(session.outbox, tx, refuse);
    const id = `${name}@${new Date(tick).toISOString()}`;
    const published = (async () => publish(undefined, event, await data(new Date(tick)), { id, tx }, undefined))();
    if (!(await endsWithin(DATA_TIMEOUT, published))) {
      throw new LanebusError(
        "HANDLER_TIMEOUT",
        `The data of a tick took over ${DATA_TIMEOUT} ms. Leave work to a handler.`,
      );
    }
    await published;
    return held.take();
  }
}
