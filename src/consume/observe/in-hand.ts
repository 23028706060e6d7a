import { crc32 } from "node:zlib";
import type { Job } from "../schedule/job.ts";
import { countBehind, type StuckKey } from "./stuck.ts";

/** Each takes about 25 bytes of a report, which is stored every second while it changes. */
const MOST_KEYS = 500;

/** `held` is by a breaker, a rate limit, a batch that is not full, or the guard against crashes. */
export type HandState = StuckKey["state"] | "held";

export type KeyInHand = [state: HandState, attempts: number, behind: number];

/** What an instance is doing with each key, for a search from another process. */
export interface InHand {
  /** By `digestOfKey`, since a key may be 1 KB long. */
  keys: Record<string, KeyInHand>;
  isPartial: boolean;
}

export function digestOfKey(key: string): string {
  return crc32(key).toString(36);
}

function stateOf({ wait, retry }: Job): HandState {
  if (!wait) return "running";
  if (wait.list.reason === "version") return "waiting-for-version";
  return retry ? "retrying" : "held";
}

/** A key's first job speaks for it. `shelved` has the keys that wait with no job in memory. */
export function listInHand(jobs: readonly Job[], shelved: readonly [string, StuckKey | undefined][]): InHand {
  const keys = new Map<string, KeyInHand>();
  let isPartial = false;
  const add = (key: string | undefined, describe: () => KeyInHand): void => {
    if (key === undefined || isPartial) return;
    const digest = digestOfKey(key);
    if (keys.has(digest)) return;
    if (keys.size < MOST_KEYS) keys.set(digest, describe());
    else isPartial = true;
  };
  for (const job of jobs) add(job.event.key, () => [stateOf(job), job.attempts, countBehind(job)]);
  for (const [key, stuck] of shelved)
    add(key, () => [stuck?.state ?? "held", stuck?.attempts ?? 0, stuck?.behind ?? 0]);
  return { keys: Object.fromEntries(keys), isPartial };
}
