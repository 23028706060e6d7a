import { LanebusError } from "../../errors.ts";
import { afterUnref, type Cancel } from "../../support/time.ts";
import { label } from "../observe/reporter.ts";
import type { Job } from "../schedule/job.ts";
import type { ConsumerSettings } from "../settings.ts";

export const NO_HANDLER_WAIT: number = 5 * 60_000;
/** Longer than that wait, so that an event which nobody knows stays with one instance until it is a dead letter. */
const OUTDATED_TIME = 2 * NO_HANDLER_WAIT;
/** An event that waits is met again every 10 s at most, so after this long the last one has gone. */
const FORGET_REVISION_TIME = 60_000;
const MOST_REMEMBERED = 1000;

interface Meetings {
  readonly first: number;
  last: number;
}

/** The types and revisions that this instance has met and has no handler for. */
export class Unhandled {
  readonly #settings: ConsumerSettings;
  /** When each was first met, and when last. */
  readonly #types = new Map<string, Meetings>();
  readonly #revisions = new Map<string, Meetings>();
  #cancelRecovery: Cancel | undefined;

  constructor(settings: ConsumerSettings) {
    this.#settings = settings;
  }

  /** Says why the job cannot run, and how long ago the first of its kind came. */
  meet(job: Job): { message: string; waited: number } {
    const { type, revision } = job.event;
    const { clock, group, reporter } = this.#settings;
    const isNewer = job.listener !== undefined;
    const kind = isNewer ? `revision ${revision} of "${type}"` : `"${type}"`;
    const otherwise = isNewer ? "" : ", or unbind the type";
    const met = isNewer ? this.#revisions : this.#types;
    const now = clock.elapsed();
    // Only an event tells of a revision, so an old instance meets one even while a newer instance is there to take it.
    if (isNewer && now - (met.get(kind)?.last ?? now) > FORGET_REVISION_TIME) met.delete(kind);
    const known = met.get(kind);
    if (known) known.last = now;
    else if (met.size < MOST_REMEMBERED) {
      met.set(kind, { first: now, last: now });
      const lacks = isNewer ? `is at revision ${revision}, which has` : "has";
      const warning = `${label(job.event, group)} ${lacks} no handler in this instance. Deploy one within five minutes${otherwise}.`;
      reporter.report("warn", new LanebusError("NO_HANDLER", warning), job.event);
    }
    // No other instance can take a broadcast copy.
    if (isNewer && !this.#settings.broadcast) this.#standBack();
    const waited = now - (met.get(kind)?.first ?? -Infinity);
    return { message: `No handler here takes ${kind}. Deploy one${otherwise}.`, waited };
  }

  /** A group's bindings tell which instances lack a type. Only an event tells of a revision, so that is not kept for good. */
  #standBack(): void {
    const { onOutdated } = this.#settings;
    if (this.#cancelRecovery) this.#cancelRecovery();
    else onOutdated(true);
    this.#cancelRecovery = afterUnref(OUTDATED_TIME, () => {
      this.#cancelRecovery = undefined;
      this.#revisions.clear();
      onOutdated(false);
    });
  }
}
