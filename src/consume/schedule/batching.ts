import type { Clock } from "../../support/clock.ts";
import type { BatchSettings } from "../settings.ts";
import type { Job, Jobs, Wait, WaitList } from "./job.ts";
import { oldestOf, type Throttle } from "./throttle.ts";

/** The jobs that wait for a batch of one handler and size. */
interface OpenBatch extends WaitList {
  readonly settings: BatchSettings;
  readonly size: number;
  /** The one job that has gone on to queue for a slot. */
  leader: Job | undefined;
}

/**
 * Holds the jobs of `onBatch` handlers until a batch is full or has waited long enough. Then the oldest goes on alone,
 * and gathers the others only once it has a slot, so a batch that had to wait for one is a full one.
 */
export class Batching implements Throttle {
  readonly #clock: Clock;
  readonly #runsAlone: (job: Job) => boolean;
  readonly #open: OpenBatch[] = [];

  constructor(clock: Clock, runsAlone: (job: Job) => boolean) {
    this.#clock = clock;
    this.#runsAlone = runsAlone;
  }

  admit(job: Job): OpenBatch | undefined {
    const size = this.#sizeFor(job);
    if (size === 1) return undefined;
    const settings = job.listener?.batch as BatchSettings;
    const known = this.#open.find((open) => open.settings === settings && open.size === size);
    if (known) return known;
    this.#open.push({ reason: "batch", jobs: new Set(), settings, size, leader: undefined });
    return this.#open.at(-1);
  }

  release(): Job | number {
    let askIn = Infinity;
    for (const open of this.#open) {
      const isLed = open.leader?.state === "ready" || open.leader?.wait?.list.reason === "rate-limit";
      const oldest = isLed ? undefined : oldestOf(open);
      if (!isLed) open.leader = undefined;
      if (!oldest) continue;
      // The parts of a batch that failed have waited once already.
      const wait = open.size === open.settings.size ? open.settings.wait : 0;
      const left = (oldest.wait as Wait).since + wait - this.#clock.elapsed();
      if (left <= 0 || open.jobs.size >= open.size || this.#cannotGrow(open)) {
        open.leader = oldest;
        return oldest;
      }
      askIn = Math.min(askIn, left);
    }
    return askIn;
  }

  gather(first: Job): Jobs {
    const open = this.admit(first);
    return open ? (this.#fill(this.#addWithFollowers([], first, open), open) as [Job]) : [first];
  }

  /** A full window holds up the rest of its route, and brings the batch nothing more. */
  #cannotGrow(open: OpenBatch): boolean {
    const batch = this.#fill([], open);
    return batch.length >= open.size || batch.some(({ route }) => route.fullness >= 1);
  }

  #fill(batch: Job[], open: OpenBatch): Job[] {
    for (const job of open.jobs) {
      if (batch.length >= open.size) break;
      this.#addWithFollowers(batch, job, open);
    }
    return batch;
  }

  /** A job brings along those that are queued right behind it in its lane. */
  #addWithFollowers(batch: Job[], first: Job, { settings, size }: OpenBatch): Job[] {
    for (const job of first.lane?.jobs ?? [first]) {
      const fits = job.route === first.route && job.listener?.batch === settings && this.#sizeFor(job) === size;
      if (job !== first && (batch.length >= size || job.state !== "queued" || !fits)) break;
      batch.push(job);
    }
    return batch;
  }

  #sizeFor(job: Job): number {
    const batch = job.listener?.batch;
    if (!batch || job.stage !== "handler" || job.attempts > 0 || job.retry || this.#runsAlone(job)) return 1;
    return job.batchSize ?? batch.size;
  }
}
