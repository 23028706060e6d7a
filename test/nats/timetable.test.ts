import { expect, it } from "vitest";
import { range } from "../../src/testing/conformance/rig.ts";
import { Timetable, type Waiting } from "../../src/transports/nats/timetable.ts";

const ROOM = { events: 100, bytes: Infinity };

function rowsOf(count: number, dueOf: (n: number) => number): Waiting[] {
  return range(count).map((n) => ({ due: dueOf(n), sequence: n + 1, consumerSequence: n + 2, size: n % 5 }));
}

function drain(timetable: Timetable) {
  const taken: Waiting[] = [];
  for (let batch = timetable.takeDue(Infinity, ROOM); batch.length > 0; batch = timetable.takeDue(Infinity, ROOM))
    taken.push(...batch);
  return taken;
}

it.each<[string, (n: number) => number]>([
  ["rising", (n) => n],
  ["falling", (n) => 5000 - n],
  ["scattered, with ties", (n) => (n * 7919) % 1000],
])("gives all that is due before its horizon, by time and then sequence (%s)", (_, dueOf) => {
  const rows = rowsOf(5000, dueOf);
  const timetable = new Timetable(1024);
  for (const row of rows) timetable.add(row);
  const taken = drain(timetable);
  expect(taken).toEqual(rows.filter(({ due }) => due < timetable.horizon).sort((a, b) => a.due - b.due));
  expect(taken.length).toBeGreaterThan(400);
  expect(taken.length).toBeLessThanOrEqual(1024);
  expect(timetable.nextDue).toBe(timetable.horizon);
});

it("gives no more than is due, or than there is room for", () => {
  const timetable = new Timetable();
  for (const row of rowsOf(10, (n) => n)) timetable.add({ ...row, size: 10 });
  expect(timetable.takeDue(1, ROOM)).toHaveLength(2);
  expect(timetable.takeDue(9, { events: 3, bytes: Infinity })).toHaveLength(3);
  expect(timetable.takeDue(9, { events: 9, bytes: 1 })).toHaveLength(1);
  expect(timetable.nextDue).toBe(6);
});
