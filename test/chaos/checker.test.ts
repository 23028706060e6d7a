import { describe, expect, it } from "vitest";
import { Checker } from "../../chaos/checker/checker.ts";
import type { Entry, Flow, Kind } from "../../chaos/history.ts";
import { routeOf } from "../../chaos/traffic.ts";

const routeOfKey = (key: number) => routeOf({ key, flow: "ordered", n: 1 });
const NEIGHBOUR = Array.from({ length: 200 }, (_, n) => 2 * n + 3).find((key) => routeOfKey(key) === routeOfKey(1));

/**
 * A history in words: "A begin 2" is process A starting event 2 of a key. "d2" is delayed, "u2" unkeyed, and "o2" of
 * another key in the same partition.
 * "A run 1 2" is a begin and a done for each, "P send 1 2" a publish and a confirm, and "wait 500" lets time pass.
 * "A doze" is a freeze that outlasts a lease.
 */
function judge(...script: string[]) {
  const checker = new Checker();
  const pairs: Record<string, Kind[]> = { run: ["begin", "done"], send: ["publish", "confirm"], doze: ["freeze"] };
  let at = 0;
  for (const line of ["A healthy, B healthy, P healthy", ...script].flatMap((part) => part.split(", "))) {
    const words = line.split(" ");
    const process = /^[A-Z]$/.test(words[0] as string) ? (words.shift() as string).charCodeAt(0) : 0;
    const [verb, ...events] = words as [string, ...string[]];
    if (verb === "wait") at += Number(events.pop());
    for (const event of events.length > 0 ? events : ["0"]) {
      const flow: Flow = event[0] === "d" ? "delayed" : event[0] === "u" ? "unkeyed" : "ordered";
      const n = Number(event.replace(/\D/, ""));
      const key = event[0] === "o" ? (NEIGHBOUR as number) : 1;
      for (const kind of pairs[verb] ?? [verb === "wait" ? "tick" : (verb as Kind)])
        checker.take({ kind, at: ++at, process, group: 0, key, flow, n });
    }
    if (verb === "doze") at += 6000;
  }
  return checker;
}

const rulesBrokenBy = (script: string) => judge(script).findings.map(({ rule }) => rule);

function cases(title: string, rows: [name: string, script: string, broken: string[]][]) {
  describe(title, () => it.each(rows)("%s", (_, script, broken) => expect(rulesBrokenBy(script)).toEqual(broken)));
}

/** Twelve seconds in which a route moves. */
function passedBy(prefix: string, first = 1) {
  return [first, first + 1].map((n) => `wait 6000, P send ${prefix}${n}, A run ${prefix}${n}, wait 1`).join(", ");
}

cases("nothing is lost", [
  ["all is handled", "P send 1 2 u1 d1, wait 1000, A run 1 u1 2 d1, end", []],
  ["the last event is missing", "P send 1 2, A run 1, end", ["lost"]],
  ["an unkeyed and a delayed event are missing", "P send u1 d1, end", ["lost", "lost"]],
  ["a handler began and never ended", "P send 1, A begin 1, A kill, end", ["lost"]],
  ["a handler only failed", "P send 1, A begin 1, A fail 1, end", ["lost"]],
  ["a handler was aborted", "P send 1, A begin 1, A abort 1, end", ["lost"]],
  ["it is handled before its confirm", "P publish 1, A run 1, P confirm 1, end", []],
  ["it was never confirmed", "P publish 1, P kill, end", []],
  ["it is a dead letter", "P send 1, A begin 1, A give-up 1, dead-letter 1, end", []],
  ["it is dropped", "P send 1, A begin 1, A give-up 1, P drop 1, end", []],
  ["its replay never comes", "P send 1, A begin 1, A give-up 1, P replay 1, end", ["lost"]],
  ["it waited behind a letter", "P send 1 2, A begin 1, A give-up 1, P drop 1, end", ["lost"]],
  ["an operator finds a letter that never failed", "P send 1, P drop 1, end", ["phantom", "lost"]],
  ["its dead letter is missing", "P send 1, A begin 1, A give-up 1, end", ["lost"]],
  ["it was never published", "P send 1, A run 1 2", ["phantom"]],
  ["it was handled, and is a dead letter too", "P send 1, A run 1, dead-letter 1, end", ["phantom"]],
  ["it was rolled back", "P publish 1, P rollback 1, P send 2, A run 2, end", []],
  ["it is handled after its rollback", "P publish 1, P rollback 1, A run 1", ["phantom"]],
  ["it is handled before its rollback", "P publish 1, A run 1, P rollback 1", ["phantom"]],
  ["its delay is ignored", "P send d1, A run d1, end", ["early"]],
]);

cases("order", [
  ["a step back", "P send 1 2 3 4, A run 1 2 3, A kill, B run 2 3 4, end", []],
  ["a skip after a step back", "P send 1 2 3 4, A run 1 2 3, A kill, B run 2 4", ["skip"]],
  ["a late copy", "P send 1 2 3 4, A run 1 2 3 2 4", ["skip"]],
  ["a late copy that is the key's last call", "P send 1 2 3, A run 1 2 3 2, end", ["skip"]],
  ["a step back that stops short", "P send 1 2 3, A run 1 2 3, A kill, B run 1 2, end", ["skip"]],
  ["a step back to the last", "P send 1 2 3, A run 1 2 3, A kill, B run 3, end", []],
  ["a start past the first", "P send 1 2, A run 2", ["skip"]],
  ["a retry", "P send 1 2, A begin 1, A fail 1, A run 1 2, end", []],
  ["going past a failure", "P send 1 2, A begin 1, A fail 1, A run 2", ["skip"]],
  ["going past what a crash cut short", "P send 1 2, A begin 1, A kill, B run 2", ["skip"]],
  ["going past a rejected publish", "harm, P send 1, P publish 2, P undo 2, P send 3, A run 1 3 2, end", []],
  ["going past an unconfirmed publish", "P publish 1 2, A run 2", ["skip"]],
  ["delayed and unkeyed events in any order", "P send u1 u2 d1 d2, wait 1000, A run u2 d2 u1 d1, end", []],
  ["one call that a freeze cut in two", "P send 1 2 3 4, A run 1, A doze, B run 2 3, A thaw, A run 2, B run 4", []],
  ["a takeover straight after a thaw", "P send 1 2 3, A doze, B run 1, B kill, A thaw, A run 2 3, end", []],
  ["a takeover after a thaw that skips", "P send 1 2 3 4, A doze, B run 1, B kill, A thaw, A run 3 4", ["skip"]],
  ["an old call that is ahead of its successor", "P send 1 2 3, A run 1 2, A doze, B run 1, A thaw, A run 3", []],
  ["an old call that skipped", "P send 1 2 3 4, A run 1, A doze, B run 1, A thaw, A run 4, B run 2 3 4", ["skip"]],
  ["a second call after a thaw", "P send 1 2 3 4, A doze, B run 1 2 3, A thaw, A run 1 2, B run 4", ["skip"]],
  ["a late call after a short freeze", "P send 1 2 3 4, A freeze, B run 1 2 3, A thaw, A run 2, B run 4", ["skip"]],
  ["a call long after a thaw", "P send 1 2 3, A doze, B run 1 2, A thaw, wait 3000, A run 1, B run 3", ["skip"]],
  ["a skip straight after a thaw", "P send 1 2 3, A run 1, A doze, A thaw, A run 3", ["skip"]],
]);

const PARKED = "P send 1 2 3, A begin 1, A give-up 1";

cases("parking", [
  ["going past a dead letter", `${PARKED}, A run 2`, ["skip"]],
  ["a replay in its place", `${PARKED}, P replay 1, A run 1 2 3, end`, []],
  ["going past a replay", `${PARKED}, P replay 1, A run 2`, ["skip"]],
  ["going past a replay that failed", `${PARKED}, P replay 1, A begin 1, A give-up 1, A run 2`, ["skip"]],
  ["a replay that comes again later", `${PARKED}, P replay 1 1, A run 1 2 1 3`, ["skip"]],
  ["going on after a drop", `${PARKED}, P drop 1, A run 2 3, end`, []],
  ["going on before the drop", `${PARKED}, A run 2, P drop 1`, ["skip"]],
  ["a drop does not free a later letter", `${PARKED}, P drop 1, A kill, B begin 1, B give-up 1, B run 2`, ["skip"]],
  ["going past a delayed letter", "P send d1 1, wait 1000, A begin d1, A give-up d1, A run 1", ["skip"]],
  ["a delayed letter is dropped", "P send d1 1, wait 1000, A begin d1, A give-up d1, P drop d1, A run 1, end", []],
  ["a replay is no repeat", `calm, ${PARKED}, P replay 1, A run 1`, []],
  ["a replay runs twice", `calm, ${PARKED}, P replay 1, A run 1 1`, ["repeat"]],
  ["a letter runs with no replay", `calm, ${PARKED}, A run 1`, ["repeat"]],
  ["a parked key waits for its operator", `${PARKED}, ${passedBy("o")}`, []],
  ["so does an unkeyed letter", "P send u1, A begin u1, A give-up u1, wait 11000", []],
  ["a key is not freed", `${PARKED}, P replay 1, wait 6000, P replay 1, wait 6000`, ["stall"]],
  ["a parked key holds up another", `${PARKED}, P send o1, wait 11000`, ["stall"]],
]);

cases("overlap", [
  ["in one process", "P send 1 d1, wait 1000, A begin 1 d1", ["overlap"]],
  ["in two processes", "P send 1, A begin 1, B begin 1", ["overlap"]],
  ["behind a cut link", "P send 1, A begin 1, A harm, B begin 1", ["overlap"]],
  ["of an aborted handler", "P send 1, A begin 1, A abort 1, B begin 1", []],
  ["of a dead process", "P send 1, A begin 1, A kill, B begin 1", []],
  ["of a frozen process", "P send 1, A begin 1, A doze, B begin 1", []],
  ["of a process that is just waking", "P send 1, A begin 1, A doze, A thaw, B begin 1", []],
  ["of a process that woke long ago", "P send 1, A begin 1, A doze, A thaw, wait 3000, B begin 1", ["overlap"]],
  ["in a freeze that no lease ends in", "P send 1, A begin 1, A freeze, wait 1000, B begin 1", ["overlap"]],
  ["in a short freeze behind a dead link", "P send 1, A harm, wait 5000, A begin 1, A freeze, B begin 1", []],
  ["in a short freeze after an outage", "P send 1, harm, wait 5000, mend, A begin 1, A freeze, B begin 1", []],
  ["in a short freeze long after", "P send 1, A harm, A mend, wait 11000, A begin 1, A freeze, B begin 1", ["overlap"]],
  ["of a process that was frozen earlier", "P send 1, A doze, A thaw, A begin 1, B begin 1", ["overlap"]],
  ["of unkeyed events", "P send u1 u2, A begin u1 u2", []],
]);

cases("a calm", [
  ["a graceful stop repeats nothing", "calm, P send 1 2, A run 1, A stop, A exit, B run 2, end", []],
  ["a graceful stop repeats", "calm, P send 1 2, A run 1, A stop, A exit, B run 1 2", ["repeat"]],
  ["an unkeyed event repeats", "calm, P send u1, A run u1, B run u1", ["repeat"]],
  ["a handler is aborted", "calm, P send 1, A begin 1, A abort 1", ["repeat"]],
  ["a retry is no repeat", "calm, P send 1, A begin 1, A fail 1, A run 1", []],
  ["a kill ends it", "calm, P send 1, A run 1, A kill, B run 1", []],
  ["an event from before it", "P send 1, A run 1, calm, P send 2, B run 1 2", []],
]);

cases("healing", [
  ["keys move in time", "calm, P send 1 2, A run 1, A kill, wait 9900, B run 2, end", []],
  ["keys move late", "calm, P send 1 2, A run 1, A kill, wait 10100, B run 2, end", ["stall"]],
  ["keys wait for the broker", "P send 1, harm, wait 60000, mend, wait 20000, A run 1, end", []],
  ["keys wait long after the broker is back", "P send 1, harm, mend, wait 31000", ["stall"]],
  ["a key is stuck in a moving partition", `P send 1 2, ${passedBy("o")}`, ["stall"]],
  ["a key is never retried", `P send 1, A begin 1, A fail 1, ${passedBy("o")}`, ["stall"]],
  ["a suspect waits its minute", `P send 1 2, A suspect 1, ${passedBy("o")}`, []],
  ["a suspect waits for longer", "P send 1, A suspect 1, wait 71000", ["stall"]],
  ["an unkeyed event is stuck", `P send u1, ${passedBy("u", 2)}`, ["stall"]],
  ["a delayed event is stuck", `P send d1, ${passedBy("")}`, ["stall"]],
  ["a key waits in a backlog", "P send o1 1 o2, wait 6000, A run o1, wait 6000, A run 1, wait 6000", []],
  ["a key waits behind a busy one", "P send o1 o2 1, A run o1, wait 6000, A run o2, wait 6000", ["stall"]],
  ["a key waits behind a failing one", `P send o1 1${", A begin o1, A fail o1, wait 6000".repeat(2)}`, ["stall"]],
  ["a key waits for its own long handler", `P send 1 2, A begin 1, ${passedBy("o")}`, []],
  ["a key waits for another's long handler", "P send o1 1, A begin o1, wait 11000", ["stall"]],
  ["a key waits for a dead handler", "P send 1, A begin 1, A kill, wait 11000", ["stall"]],
  ["a busy key falls behind", "P send 1 2, wait 6000, A run 1, wait 6000, P send o1, A run o1, wait 1", []],
  ["a key is stuck in a storm", `P send 1, harm, ${passedBy("o")}`, []],
  ["a publish hangs", "harm, P publish 1, wait 41000", ["publish"]],
  ["a publish waits out a freeze", "P publish 1, P freeze, wait 60000, P thaw, wait 1000, P confirm 1", []],
  ["a publish times out in an outage", "harm, P publish 1, wait 30000, P reject 1, end", []],
  ["a publish gives up early", "harm, P publish 1, wait 5000, P reject 1", ["publish"]],
  ["a publish is rejected in a calm", "calm, P publish 1, P undo 1", ["publish"]],
  ["a stop leaves a publish unanswered", "P publish 1, P stop, P exit", ["publish"]],
  ["a process dies by itself", "A crash", ["process"]],
  ["a process never exits", "A stop, end", ["process"]],
  ["a process stays unwell", "A unhealthy, end", ["process"]],
]);

it("times the takeover of an instance that is killed in a calm", () => {
  const waiting = "calm, P send 1 2, A run 1, A kill, wait 6000";
  expect(judge(waiting).progress.orphans).toBe(1);
  expect(judge(waiting, "B run 2").progress).toMatchObject({ orphans: 0, takeovers: [6002] });
});

it("waits for a key that has stepped back to run forward again", () => {
  const behind = "P send 1 2, A run 1 2, A kill, B run 1";
  expect(judge(behind).outstanding(Infinity)).toBe(1);
  expect(judge(behind, "B run 2").outstanding(Infinity)).toBe(0);
});

it("every group that listens is owed the event", () => {
  const checker = new Checker();
  const entry = { at: 1, process: 1, group: 0, key: 4, flow: "ordered", n: 1 } as const;
  for (const kind of ["healthy", "publish", "confirm", "begin", "done", "end"] as const)
    checker.take({ ...entry, kind });
  expect(checker.findings).toMatchObject([{ rule: "lost", group: 1 }]);
});

it("finds one lost event among a million, and keeps nothing of the others", () => {
  const checker = new Checker();
  const take = (kind: Kind, key: number, n: number) =>
    checker.take({ kind, at: 1, process: 1, group: 0, key, flow: "ordered", n } satisfies Entry);
  const before = process.memoryUsage().heapUsed;
  take("healthy", 0, 0);
  for (let n = 1; n <= 2000; n++) {
    for (let key = 1; key < 1000; key += 2) {
      take("publish", key, n);
      take("confirm", key, n);
      if (n === 2000 && key === 77) continue;
      take("begin", key, n);
      take("done", key, n);
    }
  }
  take("end", 0, 0);
  expect(checker.findings).toMatchObject([{ rule: "lost", step: { key: 77, n: 2000 } }]);
  expect(checker.counts.confirmed).toBe(1_000_000);
  // A record for each event would take over 200 MB.
  expect(process.memoryUsage().heapUsed - before).toBeLessThan(100e6);
});
