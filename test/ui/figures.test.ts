import { describe, expect, it } from "vitest";
import { range } from "../../src/testing/conformance/rig.ts";
import { type History, seriesOf, withSnapshot } from "../../src/ui/page/history.ts";
import { choosePlotted } from "../../src/ui/page/plotted.ts";
import { wiringOf } from "../../src/ui/page/wiring.ts";

/** A reading at a time in seconds, with each instance's count. */
type Reading = [at: number, instances: Record<string, number>];

function ratesOf(...readings: Reading[]) {
  let history: History = { samples: [] };
  for (const [at, instances] of readings) {
    const reports = Object.entries(instances).map(([id, handled]) => ({ id, handled, failed: 0 }));
    history = withSnapshot(history, { at: 1e9 + at * 1000, groups: [{ name: "orders", backlog: 0, reports }] });
  }
  return seriesOf(history.samples, "orders", "handled");
}

describe("throughput", () => {
  it("adds up instances", () => {
    expect(ratesOf([0, { a: 0, b: 50 }], [2, { a: 100, b: 90 }])).toEqual([null, 70]);
  });

  it("is unknown, and not zero or a spike, at the first reading of a new instance", () => {
    const readings: Reading[] = [
      [0, { a: 0, b: 9000 }],
      [2, { a: 20, c: 5000 }],
      [4, { a: 40, c: 5020 }],
      [6, { d: 0 }],
    ];
    expect(ratesOf(...readings)).toEqual([null, null, 20, null]);
  });

  it("gives bursts of 100 events every 10 s as 10 a second, and zero once they end", () => {
    const readings = range(22).map((step): Reading => [2 * step, { a: 100 * Math.min(3, Math.ceil(step / 5)) }]);
    const rates = ratesOf(...readings);
    expect(rates.slice(5, 16)).toEqual(range(11).map(() => 10));
    expect(rates.at(-1)).toBe(0);
  });

  it("loses nothing to a reading that comes early, and breaks the line after a long silence", () => {
    const readings = [0, 2, 2, 2.5, 4, 300].map((at): Reading => [at, { a: 10 * at }]);
    expect(ratesOf(...readings)).toEqual([null, 10, 10, null, null]);
  });
});

describe("the plotted groups", () => {
  const sampleOf = (seconds: number, backlogs: Record<string, number>) => ({
    at: seconds * 1000,
    readings: new Map(Object.entries(backlogs).map(([name, backlog]) => [name, { backlog }])),
  });
  const groups = ["a", "b", "c", "growing"];

  it("include one that grows now, before those that once spiked or stand still, and the others keep their colours", () => {
    const past = [sampleOf(0, { a: 9000, b: 8000, c: 7000, growing: 0 })];
    const before = choosePlotted(groups, past, [undefined, undefined, undefined]);
    expect(before).toEqual(["a", "b", "c"]);
    const samples = [
      ...past,
      ...[20, 80].map((growing) => sampleOf(100 + growing / 2, { a: 0, b: 500, c: 900, growing })),
    ];
    expect(choosePlotted(groups, samples, before)).toEqual(["growing", "b", "c"]);
    expect(choosePlotted(groups, samples, [undefined])).toEqual(["growing"]);
  });
});

describe("routing", () => {
  const bindings = { audit: ["*"], idle: [], orders: ["ticket.created"], search: ["ticket.*"] };
  const groups = Object.entries(bindings).map(([name, bindings]) => ({ name, bindings }));
  const wires = (search: string) =>
    wiringOf(groups, search).wires.map(
      ({ pattern, group, implied }) => `${pattern} ${implied ? "~" : ">"} ${group.name}`,
    );

  it("wires a type to the groups that hear it through a pattern too", () => {
    expect(wires("ticket.created")).toEqual([
      "ticket.created ~ audit",
      "ticket.created > orders",
      "ticket.created ~ search",
    ]);
    expect(wires("orders")).toEqual(["ticket.created > orders"]);
    expect(wiringOf(groups, "").groups.map(({ name }) => name)).toEqual(["audit", "search", "orders", "idle"]);
  });

  it("says who would hear a type that nobody names", () => {
    expect(wires("ticket.sold")).toEqual(["ticket.sold ~ audit", "ticket.sold ~ search"]);
    expect(wires("ticket.create")).toEqual(["ticket.create ~ audit", "ticket.create ~ search"]);
    expect(wires("Ticket.Created")).toEqual(["Ticket.Created ~ audit"]);
    for (const search of ["ticket created", "ticket.", "*.created"]) expect(wiringOf(groups, search)).toBeUndefined();
  });
});
