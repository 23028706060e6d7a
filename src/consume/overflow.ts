import { LanebusError } from "../errors.ts";
import type { Job } from "./job.ts";
import type { Lanes } from "./lanes.ts";
import type { Mover } from "./mover.ts";
import type { Route } from "./route.ts";

/** How long an early version stays away, so that a gap that never closes does not spin the broker. */
const RETURN_DELAY = 250;

function distance(job: Job): number {
  return (job.event.version ?? 0) - (job.gap?.missing ?? 0);
}

function overflows({ early, earlyBytes, window }: Route): boolean {
  return early.size > window.events / 2 || earlyBytes > window.bytes / 2;
}

/**
 * Early versions may fill half of a window, so that their predecessors can still be read. Past that, the one furthest
 * from its turn leaves its lane and goes to the tail of the route.
 */
export function takeOverflow(route: Route, lanes: Lanes): Job | undefined {
  if (!overflows(route)) return undefined;
  let furthest: Job | undefined;
  for (const job of route.early) if (!furthest || distance(job) >= distance(furthest)) furthest = job;
  if (furthest) lanes.detach(furthest);
  return furthest;
}

/** False if the job has to go back to its lane. */
export async function sendOverflowAway(job: Job, mover: Mover, broadcast: boolean): Promise<boolean> {
  if (!broadcast) return mover.handBack(job, RETURN_DELAY);
  // The tail of a broadcast route would give every instance another copy.
  const message = `Too many early versions are waiting, this one for the missing version ${job.gap?.missing}. Publish or replay that version, then replay this one.`;
  job.giveUp("dead-letter", "version-gap", new LanebusError("VERSION_GAP", message));
  return false;
}
