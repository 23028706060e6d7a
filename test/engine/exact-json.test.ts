import fc from "fast-check";
import { expect, it } from "vitest";
import { plainData, readEnvelope } from "../../src/event/envelope.ts";
import { memory, PermanentError } from "../../src/index.ts";
import { readJson } from "../../src/support/exact-json.ts";
import { Rig, until } from "../../src/testing/conformance/rig.ts";

const envelopeOf = (json: string) =>
  `{"specversion":"1.0","id":"1","type":"t","source":"s","metadata":${JSON.stringify(json)},"data":${json}}`;

it.each([
  ["1800000000000000001", "1800000000000000001"],
  ["-9007199254740993", "-9007199254740993"],
  ["1152921504606846976", "1152921504606846976"],
  ["1000000000000000000000000", "1000000000000000000000000"],
  ["1800000000000000001.0", "1800000000000000001"],
  ["1.800000000000000001e18", "1800000000000000001"],
  ["-0.01800000000000000001E+21", "-18000000000000000010"],
  ["180000000000000000100e-2", "1800000000000000001"],
  ["1e999999999", "1e999999999"],
  ["9007199254740991", 2 ** 53 - 1],
  ["9007199254740992", 2 ** 53],
  ["1152921504606847000", 2 ** 60],
  ["1e+21", 1e21],
  ["6.02E23", 6.02e23],
  ["1800000000000000000.0", 1.8e18],
  ["1800000000000000001.5", 1.8e18],
  ["0.12345678901234567890", 0.12345678901234568],
])("reads %s as %j in data, metadata and a bare body", (token, n) => {
  const json = `{"n":${token},"in":[{"n":${token}}]}`;
  const { data, metadata } = readEnvelope(Buffer.from(envelopeOf(json)));
  for (const read of [data, metadata, plainData(json)]) expect(read).toEqual({ n, in: [{ n }] });
  expect(plainData(token)).toBe(n);
});

it("shows a handler, a tail and the dead letters the same digits", async () => {
  const transport = memory();
  await using rig = new Rig(transport);
  const seen: unknown[] = [];
  const bus = await rig.instance((bus) =>
    bus.group("g").on("t", (data) => {
      seen.push(data);
      throw new PermanentError("No");
    }),
  );
  const tail = await bus.tail();
  const other = await transport.open({ namespace: rig.namespace, report: () => {} } as never);
  await other.append([{ type: "t", body: envelopeOf('{"n":1800000000000000001}'), token: "1" } as never]);
  await other.close();
  await until(() => bus.health().groups[0]?.dead === 1);
  seen.push((await tail.next()).value.data, (await bus.deadLetters("g").list())[0]?.event.data);
  expect(seen).toEqual(Array(3).fill({ n: "1800000000000000001" }));
});

it("changes nothing that JavaScript wrote, beside a number that it would round", () => {
  const awkward = fc.constantFrom('"1800000000000000001', "\\", '\\"', "1800000000000000001", "\n1e999");
  const values = fc.array(fc.oneof(fc.jsonValue(), fc.double({ noNaN: true }), awkward));
  const property = fc.property(values, (value) => {
    const json = JSON.stringify(value);
    expect(readJson(`[${json},9007199254740993]`)).toEqual([JSON.parse(json), "9007199254740993"]);
  });
  fc.assert(property, { numRuns: 500, seed: 1 });
});

it("keeps the digits of any integer", () => {
  const property = fc.property(fc.bigInt(-(10n ** 30n), 10n ** 30n), (n) => String(readJson(`${n}`)) === `${n}`);
  fc.assert(property, { numRuns: 2000, seed: 1 });
});

it("finds a number at any depth", () => {
  let value = readJson(`${"[".repeat(50_000)}9007199254740993${"]".repeat(50_000)}`);
  while (Array.isArray(value)) [value] = value;
  expect(value).toBe("9007199254740993");
});

it("reads text and its bytes alike, with a byte order mark too", () => {
  expect([plainData("\uFEFF[1]"), plainData(Buffer.from("\uFEFF[1]"))]).toEqual([[1], [1]]);
});
