import type { BusEvent } from "../../event/envelope.ts";
import type { Delivery } from "../../port/transport.ts";
import type { Cancel } from "../../support/time.ts";
import type { Failure } from "../handler.ts";
import type { ExternalNote, Gap, Note } from "../note.ts";
import type { Listener } from "../settings.ts";
import type { Lane } from "./lane.ts";
import type { Route } from "./route.ts";
import type { JobState, WaitReason } from "./states.ts";

/** The jobs that wait for one thing, oldest first. Only the scheduler adds and removes them. */
export interface WaitList {
  readonly reason: WaitReason;
  readonly jobs: Set<Job>;
}

export interface Wait {
  readonly list: WaitList;
  /** By `Clock.elapsed`. */
  readonly since: number;
  /** Infinity if it is up to a throttle. */
  readonly until: number;
  readonly cancelTimer: Cancel | undefined;
}

/** What a job's next slot is for. */
export type Stage = "handler" | "fallback" | "dead-letter";

/**
 * Whether a handler has run on the event, and so may have saved and then failed. When that was elsewhere, or before
 * a replay, the entity may have moved on since, and an older version must not overwrite it.
 */
export type Tried = "never" | "here" | "elsewhere";

/** Why a job has to be tried again. Times are by the broker's clock. */
export interface Retry {
  readonly error: unknown;
  /** Of its first failure in this instance. */
  readonly since: number;
  readonly at: number;
}

/** One delivery, from the moment that it is read until it is settled or left to the broker. */
export class Job {
  /** The route that it was read from. Its slots count there, even once it has been moved to another. */
  readonly readFrom: Route;
  readonly delivery: Delivery;
  readonly note: Note | undefined;
  readonly listener: Listener | undefined;
  readonly size: number;
  readonly readAt: number;
  /** This very delivery failed under an earlier owner. */
  readonly failedBefore: boolean;
  readonly crashes: number;

  // Where it is. Only the scheduler writes these.
  route: Route;
  state: JobState = "queued";
  wait: Wait | undefined = undefined;
  lane: Lane<Job> | undefined = undefined;
  /** When it last got a slot. */
  startedAt = 0;

  // What has happened to it. Only the methods below write these.
  event: BusEvent;
  stage: Stage = "handler";
  /** Failed attempts so far. */
  attempts: number;
  tried: Tried;
  retry: Retry | undefined = undefined;
  gap: Gap | undefined;
  failure: Failure | undefined = undefined;
  /** Set once a batch with this job in it has failed, or has had to leave it out. */
  batchSize: number | undefined = undefined;
  acked = false;
  #isEventUsed = false;

  constructor(route: Route, delivery: Delivery, note: Note | undefined, event: BusEvent, listener?: Listener) {
    const history = route.claim.history(delivery);
    this.readFrom = route;
    this.route = route;
    this.delivery = delivery;
    this.note = note;
    this.listener = listener;
    this.size = delivery.body.length;
    this.readAt = route.readAt;
    this.failedBefore = (history?.attempts ?? 0) > 0;
    this.crashes = history?.crashes ?? 0;
    this.event = event;
    this.attempts = Math.max(history?.attempts ?? 0, note?.attempts ?? 0);
    this.tried = this.attempts > 0 || note?.tried ? "elsewhere" : "never";
    this.gap = note?.gap;
  }

  /** When it first became due, by the broker's clock or else the publisher's. */
  get due(): number | undefined {
    return this.note?.due ?? this.delivery.time ?? (Date.parse(this.event.time ?? "") || undefined);
  }

  /** For a message that other software wrote: what a copy of it must carry besides its bytes. */
  get externalNote(): ExternalNote | undefined {
    const { external, type } = this.delivery;
    const message = external ? { ...external, type, origin: external.origin() } : this.note?.external;
    return message && { ...message, anonymous: (message.anonymous && this.event.id === message.id) || undefined };
  }

  /** What a copy of it must carry, to go on from where it is. */
  noteForCopy(now: number): Note {
    return {
      attempts: this.attempts,
      due: this.due ?? now,
      replayed: this.note?.replayed,
      tried: this.tried !== "never" || (this.crashes > 0 && this.listener?.gate !== undefined),
      gap: this.gap,
      external: this.externalNote,
    };
  }

  /** A schema or a handler may change the event's data, so each later attempt gets a fresh copy. */
  useEvent(decoder: { decode(delivery: Delivery, note: Note | undefined): BusEvent }): void {
    if (this.#isEventUsed) this.event = decoder.decode(this.delivery, this.note);
    this.#isEventUsed = true;
  }

  markTried(): void {
    this.tried = "here";
  }

  spendAttempts(count: number): void {
    this.attempts += count;
  }

  planRetry(error: unknown, now: number, delay: number): void {
    this.retry = { error, since: this.retry?.since ?? now, at: now + delay };
  }

  awaitVersion(missing: number, now: number): Gap {
    if (this.gap?.missing !== missing) this.gap = { missing, since: now };
    return this.gap;
  }

  limitBatch(size: number): void {
    this.batchSize = size;
  }

  giveUp(stage: "fallback" | "dead-letter", reason: Failure["reason"], error: unknown): void {
    this.stage = stage;
    this.failure = { reason, error, attempts: this.attempts };
  }

  ack(): void {
    if (this.acked) return;
    this.acked = true;
    this.route.claim.ack(this.delivery);
  }
}

/** The jobs that share a slot: one, or a batch. Those of one key are side by side, in order. */
export type Jobs = readonly [Job, ...Job[]];
