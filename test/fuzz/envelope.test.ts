import assert from "node:assert/strict";
import fc from "fast-check";
import { expect, it } from "vitest";
import { type BusEvent, readEnvelope, writeEnvelope } from "../../src/event/envelope.ts";
import { toJson } from "../../src/event/json.ts";
import { aBody, anyText, guardPrototypes, runs, SPECIAL_NAMES } from "./inputs.ts";

guardPrototypes();

function tryReading(body: string | Uint8Array) {
  try {
    return readEnvelope(body);
  } catch (error) {
    assert.equal((error as { code?: string }).code, "UNREADABLE");
    return undefined;
  }
}

it("reads any bytes as a well-formed event, or refuses them as unreadable", () => {
  const outcomes = { read: 0, refused: 0 };
  const property = fc.property(aBody, (body) => {
    const event = tryReading(body);
    outcomes[event ? "read" : "refused"]++;
    if (!event) return;
    const { id, type, source, correlationId, key, time, causationId, traceparent, version, ttl, metadata } = event;
    for (const text of [id, type, source]) assert(typeof text === "string" && text !== "");
    for (const text of [correlationId, key, time, causationId, traceparent])
      assert.equal(typeof (text ?? ""), "string");
    assert(key !== "" && Number.isSafeInteger(version ?? 0) && Number.isSafeInteger(ttl ?? 0) && (ttl ?? 0) >= 0);
    for (const object of [event, metadata]) assert.equal(Object.getPrototypeOf(object), Object.prototype);
  });
  fc.assert(property, runs(2000));
  expect(Math.min(outcomes.read, outcomes.refused)).toBeGreaterThan(400);
});

it("reads back whatever it wrote", () => {
  const some = anyText.filter((text) => text !== "");
  const maybe = <T>(values: fc.Arbitrary<T>) => fc.option(values, { nil: undefined });
  const json = fc.jsonValue({ maxDepth: 3 }).map((value) => JSON.parse(JSON.stringify(value)));
  const record = fc
    .array(fc.tuple(fc.oneof(fc.constantFrom(...SPECIAL_NAMES), anyText), fc.oneof(json, anyText)))
    .map((members) => Object.fromEntries(members));
  const events = fc.record<BusEvent>(
    {
      id: some,
      type: fc.constant("a.b:c"),
      key: maybe(some),
      version: maybe(fc.maxSafeInteger()),
      revision: fc.integer({ min: 1, max: 5 }),
      data: maybe(fc.oneof(json, record, anyText)),
      metadata: record,
      time: fc.constant("2026-03-01T12:00:00.000Z"),
      source: fc.constant("tickets"),
      correlationId: some,
      causationId: maybe(some),
      ttl: maybe(fc.maxSafeNat()),
      traceparent: maybe(some),
    },
    { noNullPrototype: true },
  );
  const property = fc.property(events, (event) => {
    const body = Buffer.from(writeEnvelope(event, toJson(event.data, "data", event.type)));
    assert.deepEqual(readEnvelope(body), event);
  });
  fc.assert(property, runs(500));
});

const withAttributes = (more: object) =>
  JSON.stringify({ specversion: "1.0", id: "1", type: "t", source: "s", ...more });

it.each([
  { ttl: " " },
  { ttl: -1 },
  { entityversion: "0x10" },
  { entityversion: "1e3" },
  { entityversion: "9007199254740993" },
  { data_base64: "not base64!" },
  { data_base64: "YQ==YQ==" },
])("refuses %j, and does not guess", (attribute) => {
  expect(() => readEnvelope(withAttributes(attribute))).toThrow(`"${Object.keys(attribute)}"`);
});

it.each(["+/8=", "+/8", "-_8", "+/\r\n8="])("reads the base64 %j", (text) => {
  expect(readEnvelope(withAttributes({ data_base64: text })).data).toEqual(Buffer.of(0xfb, 0xff));
});
