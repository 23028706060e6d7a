import fc from "fast-check";
import { afterEach, expect } from "vitest";

/** FUZZ_SCALE multiplies the number of cases, and FUZZ_SEED gives others. */
export function runs(count: number) {
  const numRuns = count * Number(process.env.FUZZ_SCALE ?? 1);
  // Shrinking the deeply nested inputs would take minutes.
  return { seed: Number(process.env.FUZZ_SEED ?? 1), numRuns, endOnFailure: true };
}

const BUILT_INS = [Object, Array, Function, String, Number, Error, Map, Promise, Buffer];
const builtIns = () => BUILT_INS.flatMap((each) => [each, each.prototype].map(Object.getOwnPropertyDescriptors));

/** Fails any test of the file that changes a built-in or its prototype. */
export function guardPrototypes() {
  const fields = (descriptors: object) =>
    Reflect.ownKeys(descriptors).flatMap((name) => [name, ...Object.values(Reflect.get(descriptors, name))]);
  const before = builtIns().flatMap(fields);
  afterEach(() => {
    const after = builtIns().flatMap(fields);
    expect([after.length, after.filter((field, index) => !Object.is(field, before[index]))]).toEqual([
      before.length,
      [],
    ]);
  });
}

export const SPECIAL_NAMES = ["__proto__", "constructor", "prototype", "toString", "valueOf", "toJSON", "then"];

/** With control characters and lone surrogates. */
export const anyText = fc.oneof(
  fc.string({ unit: fc.integer({ min: 0, max: 0xffff }).map((unit) => String.fromCharCode(unit)) }),
  fc.string(),
  fc.constantFrom(
    ...SPECIAL_NAMES,
    "",
    " ",
    "\0",
    "\ud800",
    "\udc00\ud800",
    "0x10",
    "1e3",
    "-1",
    "%s",
    "a:".repeat(75),
  ),
);

export const quoted = (texts: fc.Arbitrary<string>) => texts.map((text) => JSON.stringify(text));

export const nested = (depth: number) => `${'{"a":['.repeat(depth / 2)}${"]}".repeat(depth / 2)}`;

/** The rest are JSON text, which can say what no value would be written as: 1e999, a name twice, or "__proto__". */
export const aNumber = fc.oneof(
  fc.integer({ min: -2, max: 5 }).map(String),
  fc.constantFrom("-0", "0.5", "1e999", "-1e999", "1e308", "-1e18", "9007199254740993", "9".repeat(400)),
);

export const objectOf = (members: [string, string][]) =>
  `{${members.map(([name, value]) => `${JSON.stringify(name)}:${value}`)}}`;

export const anyJson: fc.Arbitrary<string> = fc.letrec<{ json: string }>((tie) => ({
  json: fc.oneof(
    { maxDepth: 3 },
    fc.oneof(aNumber, quoted(anyText), fc.constantFrom("null", "true", "false")),
    fc.array(tie("json"), { maxLength: 3 }).map((items) => `[${items}]`),
    fc
      .array(fc.tuple(fc.oneof(fc.constantFrom(...SPECIAL_NAMES), anyText), tie("json")), { maxLength: 3 })
      .map(objectOf),
    fc.constantFrom(
      '{"__proto__":{"polluted":true}}',
      '{"constructor":{"prototype":{"polluted":true}}}',
      '{"toString":1,"valueOf":1}',
      nested(10_000),
    ),
  ),
})).json;

/** An object that is mostly as `shape` says, so that a reader gets far into it. */
export function nearly(shape: Record<string, fc.Arbitrary<string>>) {
  const faults = fc.array(
    fc.tuple(fc.constantFrom(...Object.keys(shape), ...SPECIAL_NAMES), fc.option(anyJson, { nil: undefined })),
    { maxLength: 2 },
  );
  return fc.tuple(fc.record(shape), faults).map(([valid, changes]) => {
    const members = [...new Map<string, string | undefined>([...Object.entries(valid), ...changes])];
    return objectOf(members.filter((member): member is [string, string] => member[1] !== undefined));
  });
}

const text = quoted(fc.string({ minLength: 1 }));
const orNull = (values: fc.Arbitrary<string>) => fc.option(values, { nil: "null", freq: 2 });

const envelopeText = nearly({
  specversion: fc.constant('"1.0"'),
  id: text,
  type: fc.constant('"fuzz"'),
  source: text,
  time: orNull(quoted(anyText)),
  partitionkey: orNull(quoted(anyText)),
  entityversion: orNull(quoted(fc.nat(3).map(String))),
  ttl: fc.constant("null"),
  correlationid: orNull(text),
  metadata: orNull(quoted(nearly({ user: anyJson }))),
  data_base64: fc.constant("null"),
  data: anyJson,
});

const garbled = fc
  .tuple(envelopeText, fc.nat(), fc.nat(3), fc.uint8Array({ maxLength: 3 }))
  .map(([json, place, cut, bytes]) => {
    const whole = Buffer.from(json);
    const at = place % whole.length;
    return Buffer.concat([whole.subarray(0, at), bytes, cut === 3 ? Buffer.of() : whole.subarray(at + cut)]);
  });

export const aBody: fc.Arbitrary<Buffer> = fc.oneof(
  { weight: 6, arbitrary: envelopeText.map((json) => Buffer.from(json)) },
  { weight: 2, arbitrary: garbled },
  { weight: 1, arbitrary: anyJson.map((json) => Buffer.from(json)) },
  { weight: 1, arbitrary: fc.uint8Array().map((bytes) => Buffer.from(bytes)) },
);

const flag = fc.boolean().map(String);
const external = orNull(nearly({ id: text, type: text, metadata: nearly({}), origin: text, key: text, source: text }));
const orJunk = (notes: fc.Arbitrary<string>) => fc.oneof({ weight: 8, arbitrary: notes }, anyJson, anyText);

export const aNote = orJunk(
  nearly({
    attempts: aNumber,
    due: aNumber,
    replayed: flag,
    tried: flag,
    gap: orNull(nearly({ missing: aNumber, since: aNumber })),
    external,
  }),
);

export const aLetterNote = orJunk(
  nearly({
    reason: fc.constant('"failed"'),
    error: nearly({ name: text, message: quoted(anyText), code: text, stack: text }),
    attempts: aNumber,
    failedAt: fc.constant('"2026-03-01T12:00:00.000Z"'),
    type: quoted(anyText),
    tried: flag,
    external,
  }),
);
