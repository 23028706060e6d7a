import { expect, it } from "vitest";
import { Checker } from "../../chaos/checker/checker.ts";
import type { Kind } from "../../chaos/history.ts";

const KEY = 4;

/**
 * Events 1 to 10 of a key are published, and `answers` says how each ended. Each receipt is "turn:event", or
 * "turn:t<event>" for the timer that the event set. Event 5 sets the timer for
 * 600 ms, and 10 for 300.
 */
function judge(receipts: string, answers: Record<number, Kind> = {}, msPerStep = 1000) {
  const { steps, findings } = new Checker({ saga: true });
  const stepOf = (n: number) => ({ key: KEY, flow: "ordered" as const, n });
  for (let n = 1; n <= 10; n++) {
    const entry = { ...stepOf(n), at: 0, process: 1, group: 0 };
    steps?.published({ ...entry, kind: "publish" });
    if (answers[n]) steps?.answered({ ...entry, kind: answers[n] as Kind });
  }
  for (const word of receipts.split(" ")) {
    const [turn, n] = (word.match(/\d+/g) ?? []).map(Number) as [number, number];
    const step = word.includes("t") ? undefined : stepOf(n);
    steps?.heard(word, { key: KEY, turn, at: turn * msPerStep, step, cause: `e${n}` });
  }
  steps?.finish(0);
  return findings.map(({ message }) => message);
}

it.each<[string, Record<number, Kind>?]>([
  ["1:1 2:2 1:1 2:2 3:3", { 1: "confirm" }],
  ["1:5 2:t5 3:6"],
  ["1:5 2:10 3:t10"],
  ["1:3 2:1", { 1: "reject" }],
])("a saga may step %s", (receipts, answers) => expect(judge(receipts, answers)).toEqual([]));

it.each<[string, string, Record<number, Kind>?, number?]>([
  ["1:1 3:3", "step 3 after step 1"],
  ["1:1 1:3", "step 1 after step 1"],
  ["1:1 2:1", "second step"],
  ["1:3 2:1", "after event 3"],
  ["1:1", "had no step", { 3: "confirm" }],
  ["1:1", "no commit", { 1: "rollback" }],
  ["1:11", "no commit"],
  ["1:5", "never ran"],
  ["1:5 2:t5 3:t5", "cleared, replaced or spent"],
  ["1:5 2:10 3:t5 4:t10", "cleared, replaced or spent"],
  ["1:5 2:t5", "500 ms early", {}, 100],
])("a saga may not step %s: %s", (receipts, finding, answers, msPerStep) =>
  expect(judge(receipts, answers, msPerStep)).toEqual([expect.stringContaining(finding)]),
);
