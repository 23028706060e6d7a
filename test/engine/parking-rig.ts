import { partitionOf } from "../../src/event/partition.ts";
import { defineEvent, PermanentError } from "../../src/index.ts";
import { tick } from "./rig.ts";

export const Padded = defineEvent<{ key: string; n: number; pad?: string }>("padded", { key: ({ key }) => key });

export const refuse = (): never => {
  throw new PermanentError("no");
};

/** Resolves a call that may need timers. */
export async function ticking<T>(call: Promise<T>) {
  let isDone = false;
  const done = () => {
    isDone = true;
  };
  call.then(done, done);
  while (!isDone) await tick(20);
  return call;
}

/** Keys of partition 0. */
export function keysTogether(prefix: string, count: number, partitions = 16) {
  const keys: string[] = [];
  for (let n = 0; keys.length < count; n++) if (partitionOf(prefix + n, partitions) === 0) keys.push(prefix + n);
  return keys;
}
