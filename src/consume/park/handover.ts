import type { LanebusError } from "../../errors.ts";
import type { StartCounter } from "../../port/transport.ts";
import { ignore, onAbort } from "../../support/async.ts";
import type { Clock } from "../../support/clock.ts";
import type { Job } from "../schedule/job.ts";
import { Route } from "../schedule/route.ts";
import type { Scheduler } from "../schedule/scheduler.ts";
import { SETTLED, type Slot } from "./key-queue.ts";
import type { Parking } from "./parking.ts";
import { awaitLeaseEnd, RunLease, type RunResult } from "./run-lease.ts";

export interface HandoverSetup {
  readonly clock: Clock;
  readonly scheduler: Scheduler;
  readonly counter: StartCounter;
  /** Aborts the running handlers of a route. */
  interrupt(reason: LanebusError, route: Route): void;
}

export interface Straggler {
  readonly lease: RunLease;
  /** Resolves when its jobs have ended and the next owner can know. */
  readonly ended: Promise<void>;
}

/** Puts the running jobs of a closed route in their keys' queues, each key's under a lease, so that the route can go. */
export function leaveRunning(parking: Parking, setup: HandoverSetup): Straggler[] {
  const { clock, scheduler, counter, interrupt } = setup;
  return scheduler.lanes.flatMap(({ key, jobs: all }) => {
    const jobs = all.filter((job) => parking.covers(job) && job.state === "running" && job.stage !== "dead-letter");
    if (jobs.length === 0) return [];
    const known = jobs.map(({ delivery }) => parking.claim.slotOf(delivery));
    const slots = known.includes(undefined) ? parking.write(key, jobs, "front") : (known as Slot[]);
    const lease = new RunLease(counter, clock);
    const route = new Route(lease, parking.catchUp.window);
    const ended = new AbortController();
    route.closed = true;
    parking.journal.edit(key, (queue) => Object.assign(queue, { running: { lease: lease.id, slots } }));
    for (const job of jobs) scheduler.transfer(job, route);
    onAbort(lease.lost, () => interrupt(lease.lost.reason as LanebusError, route));
    void route.until(() => route.jobs === 0).then(() => ended.abort());
    return { lease, ended: lease.keep(ended.signal, () => resultOf(jobs)) };
  });
}

/** A batch may end before an early version. */
function resultOf(jobs: readonly Job[]): RunResult {
  const unsettled = jobs.findIndex(({ acked }) => !acked);
  if (unsettled !== 0) return { settled: unsettled === -1 ? jobs.length : unsettled };
  // A version gate runs an event again only if it has a failed attempt.
  return { attempts: Math.max(...jobs.map(({ attempts, listener }) => Math.max(attempts, listener?.gate ? 1 : 0))) };
}

/** Lets each key that an earlier owner is still running go on, when that owner is done with it or gone. */
export function awaitRunning(parking: Parking, { clock, counter }: HandoverSetup): void {
  const { journal, claim } = parking;
  for (const { key, running } of journal.queues.values()) {
    if (!running) continue;
    void awaitLeaseEnd(counter, running.lease, clock, claim.draining).then((result) => {
      if (claim.draining.aborted) return;
      journal.edit(key, (queue) => Object.assign(queue, { running: undefined, holders: Number(!result) }));
      if (result && "attempts" in result) for (const slot of running.slots) claim.mark(key, slot, result.attempts);
      else for (const slot of running.slots.slice(0, result?.settled ?? 0)) claim.mark(key, slot, SETTLED);
      journal.afterCommit(() => void counter.write(running.lease, 0).catch(ignore));
      parking.open(key);
    });
  }
}
