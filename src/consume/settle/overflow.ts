import { LanebusError } from "../../errors.ts";
import type { Breakers } from "../schedule/breaker.ts";
import type { Job } from "../schedule/job.ts";
import type { Route } from "../schedule/route.ts";
import type { Scheduler } from "../schedule/scheduler.ts";
import { AWAIT_BROKER, type OutcomePolicy } from "./policy.ts";

/** How long an early version stays away, so that a gap that never closes does not spin the broker. */
const RETURN_DELAY = 250;

function distance(job: Job): number {
  return (job.event.version ?? 0) - (job.gap?.missing ?? 0);
}

/**
 * Early versions may fill half of a window, so that their predecessors can still be read. Past that, the one furthest
 * from being next leaves its lane, and goes to the tail of the route.
 */
export function shedEarlyVersion(route: Route, scheduler: Scheduler, policy: OutcomePolicy, broadcast: boolean): void {
  const { counts, earlyBytes, window } = route;
  if (counts.version <= window.events / 2 && earlyBytes <= window.bytes / 2) return;
  const early = scheduler.waiting("version").filter((job) => job.route === route);
  const job = early.reduce((furthest, each) => (distance(each) >= distance(furthest) ? each : furthest));
  scheduler.detach(job);
  // The tail of a broadcast route would give every instance another copy.
  if (broadcast) {
    const message = `Too many early versions are waiting, this one for the missing version ${job.gap?.missing}. Publish or replay that version, then replay this one.`;
    job.giveUp("dead-letter", "version-gap", new LanebusError("VERSION_GAP", message));
    scheduler.settle([job], ["again"]);
  } else void policy.requeue(job, RETURN_DELAY, AWAIT_BROKER).then((step) => scheduler.settle([job], [step]));
}

/**
 * Where instances compete, the events that breakers hold may fill half of a window, so that those of other handlers can
 * still be read. Past that, the oldest go back to the broker for a while, with no attempt spent.
 */
export function shedHeldEvents(route: Route, scheduler: Scheduler, policy: OutcomePolicy, breakers: Breakers): void {
  if (route.counts.breaker === 0 || route.claim.exclusive || route.fullness <= 1 / 2) return;
  // A shedding that is under way has yet to make its room.
  if (breakers.areAllOpen || route.counts.running > route.slots) return;
  const held = scheduler.waiting("breaker").filter((job) => job.route === route && !job.lane);
  for (const job of held.slice(0, Math.ceil(held.length / 4))) {
    scheduler.detach(job);
    void policy.requeue(job, breakers.absenceOf(job), AWAIT_BROKER).then((step) => {
      scheduler.settle([job], [step]);
      shedHeldEvents(route, scheduler, policy, breakers);
    });
  }
}
