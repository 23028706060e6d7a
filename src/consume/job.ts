import type { BusEvent } from "../event/envelope.ts";
import type { Cancel } from "../support/time.ts";
import type { Delivery } from "../transport/port.ts";
import type { Failure } from "./failure.ts";
import type { Lane } from "./lanes.ts";
import type { Gap, Note } from "./note.ts";
import type { Route } from "./route.ts";
import type { Listener } from "./settings.ts";
import type { Setback } from "./stuck.ts";
import type { Turn } from "./turn.ts";
import type { Tried } from "./version-gate.ts";

/** One delivery, from the moment that it is read until it is settled or handed back. */
export class Job {
  readonly route: Route;
  readonly delivery: Delivery;
  readonly note: Note | undefined;
  readonly size: number;
  readonly readAt: number = performance.now();
  /** This very delivery failed under an earlier owner. */
  readonly failedBefore: boolean;
  event: BusEvent;
  /** A schema or a handler has had `event.data`, so another turn needs a fresh copy. */
  eventUsed = false;
  listener: Listener | undefined = undefined;
  lane: Lane | undefined = undefined;
  /** What its next turn is for. */
  stage: "handler" | "fallback" | "dead-letter" = "handler";
  failure: Failure | undefined = undefined;
  setback: Setback | undefined = undefined;
  turn: Turn | undefined = undefined;
  /** Failed attempts so far. */
  attempts: number;
  readonly crashes: number;
  tried: Tried;
  gap: Gap | undefined;
  acked = false;
  /** When it last got a slot. */
  startedAt = 0;
  /** Set while it waits for a retry or for a missing version. */
  cancelWait: Cancel | undefined = undefined;

  constructor(route: Route, delivery: Delivery, note: Note | undefined, event: BusEvent) {
    const history = route.claim.history(delivery);
    this.route = route;
    this.delivery = delivery;
    this.note = note;
    this.size = delivery.body.length;
    this.failedBefore = (history?.attempts ?? 0) > 0;
    this.event = event;
    this.attempts = Math.max(history?.attempts ?? 0, note?.attempts ?? 0);
    this.crashes = history?.crashes ?? 0;
    this.tried = this.attempts > 0 || note?.tried ? "elsewhere" : "never";
    this.gap = note?.gap;
  }

  /** When it first became due, by the broker's clock or else the publisher's. */
  get due(): number | undefined {
    return this.note?.due ?? this.delivery.time ?? (Date.parse(this.event.time ?? "") || undefined);
  }

  ack(): void {
    if (this.acked) return;
    this.acked = true;
    this.route.claim.ack(this.delivery);
  }

  putOff(error: unknown, now: number, delay: number): void {
    this.setback = { error, since: this.setback?.since ?? now, nextTry: now + delay };
  }

  giveUp(stage: "fallback" | "dead-letter", reason: Failure["reason"], error: unknown): void {
    this.stage = stage;
    this.failure = { reason, error, attempts: this.attempts };
  }
}
