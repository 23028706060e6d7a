import { expect, it } from "vitest";
import { createBus, defineEvent, memory } from "../../src/index.ts";
import { eventStore } from "../../src/transports/eventstore/index.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { Keyed, newBus, refuses, started, useRig, Versioned } from "./rig.ts";

useRig();

const nothing = () => {};
const step = { key: "a", n: 1 };

/** Each value must be refused, by a message that names the first option in it. */
function itRefuses(owner: string, call: (options: never) => unknown, values: object[]) {
  it.each([{ unheardOf: 1 }, ...values])(`${owner} refuses %o`, async (options) => {
    await refuses(() => call(options as never), "INVALID_OPTION", Object.keys(options)[0]);
  });
  it.each([null, "fast"])(`${owner} refuses %j for its options`, async (options) => {
    await refuses(() => call(options as never), "INVALID_OPTION", /must be an object/);
  });
}

itRefuses(
  "createBus",
  (options: object) =>
    createBus((options?.constructor === Object ? { transport: memory(), ...options } : options) as never),
  [
    { transport: undefined },
    { transport: memory },
    { service: 'a"b' },
    { partitions: 0 },
    { partitions: 1.5 },
    { partitions: 257 },
    { retention: -1 },
    { publishTimeout: "30s" },
    { maxEventSize: 0 },
    { logger: { info: nothing } },
    { hooks: { onFail: nothing } },
    { hooks: { onAck: true } },
    { middleware: nothing },
    { middleware: [{ consume: nothing }] },
  ],
);

itRefuses("group", (options) => newBus().group("g", options), [
  { concurrency: 0 },
  { concurrency: "4" },
  { retry: 3 },
  { retry: { attempts: 0 } },
  { retry: { attempts: 2.5 } },
  { retry: { delay: -1 } },
  { retry: { delay: 100, maxDelay: 50 } },
  { retry: { retries: 3 } },
  { timeout: 0 },
  { timeout: Number.NaN },
  { ack: true },
  { ackWait: 1000 },
  { filter: "x" },
  { ttl: -5 },
  { fallback: "other" },
  { from: "start" },
  { ordered: "false" },
  { broadcast: 1 },
  { breaker: {} },
  { transport: "memory" },
  { decode: nothing },
  { key: nothing },
  { external: "" },
  { external: "queue", broadcast: true },
  { ordered: true, external: "queue" },
]);

itRefuses("on", (options) => newBus().group("g").on(Versioned, nothing, options), [
  { bind: "no" },
  { currentVersion: nothing },
  { firstVersion: 0.5, currentVersion: nothing },
  { gapTimeout: 0, currentVersion: nothing, firstVersion: 1 },
]);

itRefuses("publish", (options) => newBus().publish(Keyed, step, options), [
  { delay: -1 },
  { delay: Infinity },
  { ttl: 0 },
  { id: "" },
  { id: 7 },
  { key: {} },
  { metadata: [] },
  { metadata: new Map() },
]);

itRefuses("defineEvent", (options) => defineEvent("a", options), [{ schema: {} }, { key: "id" }, { version: 1 }]);
itRefuses("stop", (options) => newBus().stop(options), [{ timeout: -1 }]);
itRefuses("list", (options) => newBus().deadLetters("g").list(options), [{ limit: 0 }, { after: 3 }]);

it("refuses a version gate that could not work", async () => {
  const gate = { currentVersion: () => 0, firstVersion: 1 };
  await refuses(() => newBus().group("g").on(Keyed, nothing, gate), "INVALID_OPTION", /defined with a version/);
  await refuses(
    () => newBus().group("g", { ordered: false }).on(Versioned, nothing, gate),
    "INVALID_OPTION",
    /ordered/,
  );
  await refuses(
    () => newBus().group("g").on(Versioned, nothing, { skipGaps: true }),
    "INVALID_OPTION",
    /currentVersion/,
  );
});

it("refuses arguments of the wrong kind", async () => {
  const bus = newBus();
  await refuses(() => createBus(undefined as never), "INVALID_OPTION");
  await refuses(() => bus.publish("step.keyed" as never, step), "INVALID_OPTION", /defineEvent/);
  await refuses(() => bus.publish({ type: 'a","b' }, step), "INVALID_OPTION", /defineEvent/);
  await refuses(() => bus.send(undefined as never, Keyed, step), "INVALID_NAME");
  await refuses(() => bus.group("g").on(Keyed, undefined as never), "INVALID_OPTION", /handler/);
  await refuses(() => bus.deadLetters("g").replay("1" as never), "INVALID_OPTION", /"all"/);
});

it.each(["", "a b", "a..b", ".a", "a.", "é", "a\n", "a>", "a*", "*.a", "a.*.b", "a.**", "x".repeat(151), 7])(
  "refuses the name %j everywhere",
  async (name) => {
    const text = name as string;
    await refuses(() => defineEvent(text), "INVALID_NAME");
    await refuses(() => newBus({ namespace: text }), "INVALID_NAME");
    await refuses(() => newBus().group(text), "INVALID_NAME");
    if (typeof name === "string") await refuses(() => newBus().group("g").on(text, nothing), "INVALID_NAME");
  },
);

it("takes types up to 150 characters, and groups and namespaces up to 64", async () => {
  for (const type of ["ticket:created", "USER_CREATED", "a-b.c", "x".repeat(150)])
    expect(defineEvent(type).type).toBe(type);
  expect(newBus({ namespace: "x".repeat(64) }).group("y".repeat(64)).name).toHaveLength(64);
  await refuses(() => newBus({ namespace: "x".repeat(65) }), "INVALID_NAME", /64/);
  await refuses(() => newBus().group("x".repeat(65)), "INVALID_NAME", /64/);
  await refuses(() => defineEvent("ticket.*"), "INVALID_NAME");
});

it.each(["nats://me:s3cret@host", "postgres://host/app?user=me&password=s3cret", "host=db password=s3cret"])(
  "keeps the password of %s out of the message",
  async (transport) => {
    const error = await refuses(() => createBus({ transport: transport as never }), "INVALID_OPTION");
    expect(error.message).not.toContain("s3cret");
  },
);

it.each(Object.entries({ eventStore, nats, postgres, rabbitmq }))("%s() never quotes a secret", (_, transport) => {
  for (const options of [{ password: 53_121 }, { tls: "53121" }, { credentials: "53121", url: "unused" }]) {
    expect(() => transport(options as never)).toThrow(expect.objectContaining({ code: "INVALID_OPTION" }));
    expect(() => transport(options as never)).not.toThrow("53121");
  }
});

it("refuses at start what memory cannot honour", async () => {
  await refuses(() => started((bus) => bus.group("g", { external: "queue" }).on("*", nothing)), "UNSUPPORTED");
});

it.each(Object.entries({ eventStore, nats, postgres, rabbitmq }))("%s() refuses a URL object", (name, transport) => {
  const url = new URL("scheme://me:hunter2@127.0.0.1");
  expect(() => transport(url as never)).toThrow(new RegExp(`^${name}\\(\\) takes a URL as a string. Pass url.href.$`));
});
