import assert from "node:assert/strict";
import fc from "fast-check";
import { beforeAll, it } from "vitest";
import { type Bus, LanebusError } from "../../src/index.ts";
import { connectLog } from "../../src/kit/log/connection.ts";
import { routeOf } from "../../src/port/driver.ts";
import { Keyed, Loose, Rig, type Step, until } from "../../src/testing/conformance/rig.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { anyJson, guardPrototypes, objectOf, runs, SPECIAL_NAMES } from "./inputs.ts";

guardPrototypes();

const KEYS = ["namespace", "group.g", "roster.g", "checkpoint.g.1", "floors.g", "keeper"];
/** On the partition, the first of these is pending in the checkpoint, and the rest are unread. */
const UNSETTLED = ["stuck.1", "stuck.2", "loose.1"];

function rigOn(log: MemoryLog) {
  return new Rig({ name: "memory", open: (settings) => connectLog(log, settings) });
}

/** What an instance that crashed has left behind. */
const records = new Map<string, string>();
const source = new MemoryLog();

beforeAll(async () => {
  const rig = rigOn(source);
  const fail = ({ key }: Step) => (key === "fine" ? undefined : Promise.reject(new Error("Not yet")));
  const bus = await rig.instance((bus) => bus.group("g", { retry: { delay: 30_000 } }).on(Keyed, fail), {
    partitions: 1,
    retention: 60_000,
  });
  const define = (bus: Bus) => bus.group("g").on(Loose, () => {});
  const other = rig.bus();
  define(other);
  for (const step of [
    { key: "stuck", n: 1 },
    { key: "fine", n: 1 },
    { key: "stuck", n: 2 },
  ])
    await bus.publish(Keyed, step);
  await other.setup();
  await until(async () => {
    for (const key of KEYS) records.set(key, (await source.stateStore.get(key))?.value ?? "");
    return records.get("floors.g") && records.get("checkpoint.g.1")?.includes('"pending":[1]');
  });
  await bus.stop();
  await other.publish(Loose, { key: "loose", n: 1 });
  await rig[Symbol.asyncDispose]();
});

const kindOf = (value: unknown) =>
  Number.isSafeInteger(value) && Number(value) >= 0 ? "count" : Object.prototype.toString.call(value);

/** Changes that a reader can tell from the truth. One position in place of another is not among them. */
function damageTo(value: unknown, name = ""): fc.Arbitrary<string> {
  const replaced = anyJson.filter((json) => kindOf(JSON.parse(json)) !== kindOf(value));
  if (typeof value !== "object" || value === null) return replaced;
  const members = Object.entries(value).map(([name, each]): [string, string] => [name, JSON.stringify(each)]);
  const write = (list: [string, string][]) =>
    Array.isArray(value) ? `[${list.map(([, json]) => json)}]` : objectOf(list);
  const inner = Object.entries(value).map(([name, each], index) =>
    damageTo(each, name).map((json) => write(members.with(index, [name, json]))),
  );
  const mayResize = !Array.isArray(value) || name === "after" || name === "queue";
  const shortened = mayResize ? members.map((_, index) => fc.constant(write(members.toSpliced(index, 1)))) : [];
  const extended = fc.tuple(fc.constantFrom(...SPECIAL_NAMES), anyJson).map((extra) => write([...members, extra]));
  return fc.oneof(replaced, ...inner, ...inner, ...shortened, ...(mayResize ? [extended] : []));
}

function damaged(text: string) {
  const cutShort = fc.nat(text.length - 1).map((length) => text.slice(0, length));
  return fc.oneof({ weight: 12, arbitrary: damageTo(JSON.parse(text)) }, cutShort);
}

async function consumeWith(key: string, value: string) {
  const log = new MemoryLog();
  // Short, so that the crashed instance is soon taken for dead.
  Object.assign(log.stateStore, { leaseTime: 600 });
  for (const [each, text] of records) await log.stateStore.put(each, each === key ? value : text, undefined);
  for (const route of [routeOf(undefined), routeOf(0)])
    for (const entry of source.route(route).entriesAfter(0))
      await log.append([{ ...entry, partition: route === 0 ? undefined : 0, delay: undefined, token: "" }]);
  const rig = rigOn(log);
  const seen = new Set<string>();
  const refusals: unknown[] = [];
  const errors = () => [...refusals, ...rig.errors];
  try {
    const bus = rig.bus();
    const note = ({ key, n }: Step) => seen.add(`${key}.${n}`);
    bus.group("g").on(Keyed, note).on(Loose, note);
    await bus.start().catch((error) => refusals.push(error));
    await bus.stats().catch((error) => refusals.push(error));
    const isNamed = () => errors().some((error) => (error as Error).message.includes(`"${key}"`));
    await until(
      () => isNamed() || UNSETTLED.every((name) => seen.has(name)),
      () => [key, value.slice(0, 1000), seen, errors()],
    );
    for (const error of errors())
      assert(
        error instanceof LanebusError && /DAMAGED_RECORD|OWNERSHIP_LOST/.test(error.code),
        `${error}: ${value.slice(0, 1000)}`,
      );
  } finally {
    await rig[Symbol.asyncDispose]();
  }
}

it.each(KEYS)("a damaged %s record is named in an error, or else every unsettled event is handled", async (key) => {
  await Promise.all(fc.sample(damaged(records.get(key) as string), runs(80)).map((value) => consumeWith(key, value)));
});
