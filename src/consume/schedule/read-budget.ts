/** A read brings about this much of a route's work: enough to outlast a trip to a distant broker. */
const READ_SPAN = 200;
/** The events that the reads of a bus's busy groups come to together. While one group waits, the others have work. */
const SHARED_BUDGET = 2048;

/** A moving count of the events settled in the last `READ_SPAN`. */
export class Throughput {
  #recent = 0;
  #measuredAt = performance.now();

  /** Gives the new count. */
  add(settled: number, now: number): number {
    this.#recent = ((this.#recent + settled) * READ_SPAN) / (READ_SPAN + Math.max(0, now - this.#measuredAt));
    this.#measuredAt = now;
    return this.#recent;
  }

  isCurrent(now: number): boolean {
    return now - this.#measuredAt < READ_SPAN;
  }
}

/** Counts more of a group's settled events, and gives the part of its recent work that it may read ahead, up to 1. */
export type ReadAllowance = (settled: number, now: number) => number;

/** Shares read-ahead between the groups of a bus, by how much of its work each does. */
export class ReadBudget {
  readonly #bus = new Throughput();
  readonly #groups: Throughput[] = [];

  addGroup(): ReadAllowance {
    const throughput = new Throughput();
    this.#groups.push(throughput);
    return (settled, now) => {
      const group = throughput.add(settled, now);
      const byWork = Math.max(group, SHARED_BUDGET) / this.#bus.add(settled, now);
      if (byWork >= 1) return 1;
      // Small reads make a group slow, which would keep its reads small. So it may always have an equal share.
      const busyGroups = this.#groups.reduce((count, each) => count + Number(each.isCurrent(now)), 0);
      return Math.min(1, Math.max(byWork, SHARED_BUDGET / busyGroups / group));
    };
  }
}
