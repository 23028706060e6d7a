import { LanebusError } from "../../errors.ts";
import { explain } from "../../support/describe.ts";
import { type Attempt, isFinished, type Outcome } from "../execute/attempt.ts";
import type { ConsumerSettings } from "../settings.ts";

/**
 * Sizes the next batches of the jobs that a batch has not finished. After a failure they come back in batches of half
 * the size, with no attempt spent, until the bad one is alone.
 */
export function splitBatch({ jobs, screened }: Attempt, result: Outcome, { group, reporter }: ConsumerSettings): void {
  const suspects = screened.filter((outcome) => !outcome).length || jobs.length;
  const failed = result.kind === "failed";
  for (const [index, job] of jobs.entries()) {
    const own = screened[index];
    // Filtered events and duplicates go along, since a key's run in a batch ends where the size changes.
    if (!own || isFinished(own) || own.kind === "interrupted") {
      if (failed) job.limitBatch(halfOf(suspects));
    } else if (own.kind !== "skipped") job.limitBatch(1);
    // A smaller batch does not wait to fill. Otherwise a run of early or expired events would cost `wait` for each.
    else job.limitBatch(job.batchSize ?? halfOf(job.listener?.batch?.size ?? 1));
  }
  if (!failed) return;
  const message = `A batch of ${suspects} in group "${group}" failed, and is tried again in parts: ${explain(result.error)}`;
  reporter.report("warn", new LanebusError("HANDLER_FAILED", message, { cause: result.error }));
}

/** Powers of two keep the sizes few. */
function halfOf(size: number): number {
  return 2 ** Math.max(0, Math.ceil(Math.log2(size)) - 1);
}
