/** A timer waits in the store. When it is due it goes through the outbox to its saga, as an event of its key. */
import { randomUUID } from "node:crypto";
import { LanebusError } from "../errors.ts";
import { type BusEvent, writeEnvelope, writeEscapedEnvelope } from "../event/envelope.ts";
import { timerType } from "../event/names.ts";
import { asBrokerError } from "../port/errors.ts";
import type { NewTimer, SagaTable } from "../port/store.ts";
import type { Clock } from "../support/clock.ts";
import { newToken } from "../support/token.ts";
import { Upkeep } from "../support/upkeep.ts";
import { removeTimer } from "./remove-timer.ts";

/** For the timers of an instance that has gone. This one knows when its own are due. */
const POLL = 500;
/** A timer's event can be lost with a broker's data, or skipped by a reset. A copy too many is dropped by its id. */
const RESEND_AFTER = 5 * 60_000;
const PAUSE_FOR_RIVAL = 20;

export interface TimerSettings {
  readonly saga: string;
  readonly table: SagaTable;
  readonly target: string;
  readonly clock: Clock;
  readonly source: string;
  readonly escapeAttributes: boolean;
  /** Called when rows have gone into the outbox. */
  nudge(): void;
  report(fault: LanebusError): void;
}

export class Timers {
  readonly upkeep: Upkeep;
  readonly #settings: TimerSettings;
  readonly #stopping = new Map<string, Promise<void>>();

  constructor(settings: TimerSettings) {
    const { saga, clock, report } = settings;
    const explain = (error: unknown): LanebusError => {
      const cause = asBrokerError(error);
      const message = `The timers of saga "${saga}" are not being sent; they are kept. ${cause.message}`;
      return new LanebusError(cause.code, message, { cause });
    };
    this.#settings = settings;
    this.upkeep = new Upkeep({ clock, poll: POLL, round: () => this.#sendDue(), explain, report });
  }

  /** It carries on the correlation, the trace and the metadata of the event whose step sets it. */
  create(name: string, due: NewTimer["due"], cause: BusEvent): NewTimer {
    const { source, clock, escapeAttributes } = this.#settings;
    const event: BusEvent = {
      ...cause,
      id: randomUUID(),
      type: timerType(name),
      source,
      time: new Date(clock.now()).toISOString(),
      causationId: cause.id,
      version: undefined,
      revision: 1,
      ttl: undefined,
    };
    const body = (escapeAttributes ? writeEscapedEnvelope : writeEnvelope)(event, undefined);
    return { name, id: event.id, due, type: event.type, body };
  }

  committed(timers: readonly NewTimer[]): void {
    for (const { due } of timers) this.upkeep.dueIn("at" in due ? due.at - this.#settings.clock.now() : due.after);
  }

  /** For a timer that is settled though its step did not commit. */
  remove(event: BusEvent): Promise<void> {
    return removeTimer(this.#settings.table, this.#settings.saga, event);
  }

  /** For a timer that was given up on. It stays set, so that its dead letter can be replayed. */
  async stopSending({ key, id }: BusEvent): Promise<void> {
    const { table, saga, report } = this.#settings;
    if (key === undefined) return;
    const stopped = table.stopSending(saga, key, id).catch((error) => report(asBrokerError(error)));
    this.#stopping.set(id, stopped);
    await stopped;
    this.#stopping.delete(id);
  }

  /** Nothing awaits a hook, so the next copy of a timer could read the store before `stopSending` has written it. */
  stopping(id: string): Promise<void> | undefined {
    return this.#stopping.get(id);
  }

  async #sendDue(): Promise<number> {
    const { table, saga, target, nudge } = this.#settings;
    const { sent, nextIn } = await table.sendDue({ saga, target, token: `${newToken()}-`, resendAfter: RESEND_AFTER });
    if (sent === 0) return nextIn > 0 ? nextIn : PAUSE_FOR_RIVAL;
    nudge();
    return 0;
  }
}
