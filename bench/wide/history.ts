import { type Case, eventsOf } from "./cases.ts";

/** Milliseconds on a clock that the machine's processes share. */
export const now = () => {
  const [seconds, nanoseconds] = process.hrtime();
  return seconds * 1000 + nanoseconds / 1e6;
};

/** When one instance first ran each event in each group, at `group * events + index`; 0 if it never did. */
export interface History {
  readonly starts: Float64Array;
  readonly ends: Float64Array;
}

/** Throws unless every group handled every event, and a key's events one after the other. Gives the last end. */
export function judge(subject: Case, histories: readonly History[]) {
  let lastEnd = 0;
  for (let group = 0; group < subject.groups; group++) {
    const freeAt = new Map<string, number>();
    for (const { key, version, index } of eventsOf(subject)) {
      const at = group * subject.events + index;
      const [first] = histories.filter(({ ends }) => ends[at] > 0).sort((a, b) => a.starts[at] - b.starts[at]);
      if (!first) throw new Error(`Group ${group} never handled version ${version} of ${key}`);
      if (!subject.unkeyed && first.starts[at] < (freeAt.get(key) ?? 0))
        throw new Error(`Group ${group} started version ${version} of ${key} before it had finished the one before`);
      freeAt.set(key, first.ends[at]);
      lastEnd = Math.max(lastEnd, first.ends[at]);
    }
  }
  return lastEnd;
}
