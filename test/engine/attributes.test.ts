import { expect, it } from "vitest";
import { partitionOf } from "../../src/event/partition.ts";
import { type Bus, type BusOptions, memory, type Outgoing, type Transport } from "../../src/index.ts";
import { Keyed, Loose, Rig, until } from "../../src/testing/conformance/rig.ts";

const TEXTS = ["a\nb", "\0", "\u007f\u0085", "\ufdd0\uffff\u{1fffe}", "lone \ud800", "\\u000a\n\\"];

/** The three rules of the specification's String type, by code point. */
function isValid(text: string) {
  return [...text].every((character) => {
    const code = character.codePointAt(0) as number;
    const within = (from: number, to: number) => code >= from && code <= to;
    const isNoncharacter = within(0xfdd0, 0xfdef) || (code & 0xfffe) === 0xfffe;
    return !(within(0, 0x1f) || within(0x7f, 0x9f) || isNoncharacter || within(0xd800, 0xdfff));
  });
}

function tapped() {
  const broker = memory();
  const sent: Outgoing[] = [];
  const transport: Transport = {
    name: "memory",
    async open(settings) {
      const connection = await broker.open(settings);
      const append = (batch: readonly Outgoing[]) => {
        sent.push(...batch);
        return connection.append(batch);
      };
      return { ...connection, append };
    },
  };
  return Object.assign(new Rig(transport), { sent, wires: () => sent.map(({ body }) => JSON.parse(String(body))) });
}

const invalidIn = ({ data: _, ...attributes }: Record<string, string>) =>
  Object.entries(attributes).filter(([, value]) => !isValid(value));

it.each(TEXTS)("with escapeAttributes, %j makes valid CloudEvents, and handlers get it as it was", async (text) => {
  await using rig = tapped();
  const seen: unknown[] = [];
  const bus = await rig.instance(
    (bus) =>
      bus
        .group("g")
        .on(Keyed, (step, ctx) => seen.push(ctx.key, ctx.id, ctx.correlationId) && ctx.publish(Loose, step))
        .on(Loose, (_, ctx) => seen.push(ctx.correlationId, ctx.causationId)),
    { escapeAttributes: true },
  );
  await bus.publish(Keyed, { key: text, n: 1 }, { id: text });
  await until(() => seen.length === 5);
  expect(seen).toEqual(Array(5).fill(text));
  expect(rig.wires().map(invalidIn)).toEqual([[], []]);
});

it.each(TEXTS)("metadata with %j is valid CloudEvents by default, to any reader of JSON", async (text) => {
  await using rig = tapped();
  await rig.bus().publish(Loose, { key: "", n: 1 }, { metadata: { [text]: text } });
  const [wire] = rig.wires();
  expect([invalidIn(wire), JSON.parse(wire.metadata)]).toEqual([[], { [text]: text }]);
});

it("keeps a key's partition and its order, whichever way each event was written", async () => {
  await using rig = tapped();
  const key = "acme\0t1";
  const seen: unknown[] = [];
  let failures = 0;
  const consumer = rig.bus();
  // The first event fails at first, so any other that took itself for another key's would overtake it.
  consumer.group("g", { retry: { delay: 20 } }).on(Keyed, ({ n }, ctx) => {
    if (n === 0 && failures++ < 2) throw new Error("not yet");
    seen.push([ctx.key, n]);
  });
  await consumer.setup();
  const ways: Partial<BusOptions>[] = [{}, { escapeAttributes: true }, {}];
  for (const [n, options] of ways.entries()) await rig.bus(options).publish(Keyed, { key, n });
  await consumer.start();
  await until(() => seen.length === 3);
  expect(seen).toEqual([0, 1, 2].map((n) => [key, n]));
  // By default it is as 0.1.0 writes and reads it.
  expect(rig.wires().map(({ partitionkey }) => partitionkey)).toEqual([key, "acme\\u0000t1", key]);
  expect(rig.sent.map(({ partition }) => partition)).toEqual(Array(3).fill(partitionOf(key, 16)));
});

it("leaves an allowed key alone, though it looks escaped", async () => {
  await using rig = tapped();
  const key = "\\u000a é 🔑";
  const seen: unknown[] = [];
  const define = (bus: Bus) => bus.group("g").on(Keyed, (_, ctx) => seen.push(ctx.key));
  await (await rig.instance(define, { escapeAttributes: true })).publish(Keyed, { key, n: 1 }, { id: "\n" });
  await until(() => seen.length === 1);
  expect([seen, rig.wires()]).toMatchObject([[key], [{ partitionkey: key, lanebusescaped: "id" }]]);
});
