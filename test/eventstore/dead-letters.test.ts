import { randomBytes } from "node:crypto";
import { describe, expect, it } from "vitest";
import { PermanentError } from "../../src/index.ts";
import { range, statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import type { EventStoreEntry } from "../../src/transports/eventstore/index.ts";
import { GROUP, MODES, Scene, type Step } from "./scene.ts";

const numbersOf = (letters: { event: { data: unknown } }[]) => letters.map(({ event }) => (event.data as Step).n);
const fail = () => Promise.reject(new PermanentError("bug"));

describe.concurrent.each(MODES)("dead letters of a group that consumes %s", (_, mode) => {
  it("are listed in pages, and dropped or replayed one by one", async () => {
    await using scene = await Scene.set();
    let broken = true;
    await scene.write(range(70));
    const bus = await scene.start(mode, ({ n }) => (broken ? fail() : scene.seen.push(n)));
    const letters = await scene.letters(bus, 70);
    const dead = bus.deadLetters(GROUP);
    const ids = (...numbers: number[]) => numbers.map((n) => letters[n]?.id as string);
    expect(numbersOf(letters)).toEqual(range(70));
    expect(letters[0]).toMatchObject({ reason: "failed", attempts: 1, error: { message: "bug" } });
    expect(numbersOf(await dead.list({ limit: 3, after: letters[30]?.id }))).toEqual([31, 32, 33]);

    broken = false;
    expect(await dead.drop([...ids(0, 2), "nonsense", "1-dead-5"])).toBe(2);
    expect(await dead.replay(ids(40, 3, 2))).toBe(2);
    await scene.untilSeen(2);
    expect(scene.seen).toEqual([3, 40]);
    expect(numbersOf(await dead.list({ limit: 3 }))).toEqual([1, 4, 5]);
    expect((await statsOf(bus, GROUP)).dead).toBe(66);
    expect(await dead.drop("all")).toBe(66);
    expect([await dead.list(), (await statsOf(bus, GROUP)).dead]).toEqual([[], 0]);
  });

  it("are replayed once by two calls at a time, and dropped only as far as a snapshot", async () => {
    await using scene = await Scene.set();
    await scene.write(range(5));
    const bus = await scene.start(mode, ({ n }) => scene.seen.push(n) && fail());
    await scene.letters(bus, 5);
    const dead = bus.deadLetters(GROUP);
    const counts = await Promise.all([dead.replay("all"), dead.replay("all")]);
    expect(counts.sort()).toEqual([0, 5]);
    await scene.letters(bus, 5);
    expect(scene.seen).toHaveLength(10);
    const { count, asOf } = await dead.snapshot();
    await scene.write([5]);
    await scene.letters(bus, 6);
    expect([count, await dead.drop({ asOf }), numbersOf(await dead.list())]).toEqual([5, 5, [5]]);
  });

  it("keep the exact text, the metadata and the raw entry, after the original is deleted", async () => {
    await using scene = await Scene.set();
    const text = '{"$type":"T","key":"k","n":1,"price":1.10,"big":12345678901234567890}';
    const raws: EventStoreEntry[] = [];
    await scene.writer.appendRaw(scene.stream, "Stepped", text, "application/json");
    const bus = await scene.start(mode, (_, { raw }) => raws.push(raw as EventStoreEntry) === 1 && fail());
    const [letter] = await scene.letters(bus, 1);
    await scene.writer.deleteStream(scene.stream, "soft");
    expect(String(letter?.body)).toBe(text);
    expect(letter?.event.metadata).toEqual({ $streamId: scene.stream, $eventNumber: 0 });
    await bus.deadLetters(GROUP).replay("all");
    await until(() => raws.length === 2);
    expect(raws[1]).toEqual(raws[0]);
  });

  it("hold an event that is as large as the server takes", async () => {
    await using scene = await Scene.set();
    const bytes = randomBytes(4_000_000);
    const got: Buffer[] = [];
    await scene.writer.appendRaw(scene.stream, "Blob", bytes);
    const bus = await scene.rig.instance((bus) =>
      bus
        .group(GROUP, { ...mode, external: scene.stream, from: "beginning" })
        .on("Blob", (data) => got.push(data as Buffer) === 1 && fail()),
    );
    expect(await scene.letters(bus, 1)).toHaveLength(1);
    expect(await bus.deadLetters(GROUP).replay("all")).toBe(1);
    await until(() => got.length === 2);
    expect(bytes.equals(got[1] as Buffer)).toBe(true);
  });
});

describe.concurrent("events that the server has parked", () => {
  async function parkTwo(scene: Scene) {
    const parked = `$persistentsubscription-${scene.stream}::${scene.subscription}-parked`;
    await scene.write([0, 1, 2]);
    await scene.subscribe();
    await until(async () => (await scene.info()).readBufferCount === 3);
    await scene.writer.park(scene.stream, scene.subscription, 2);
    await until(async () => (await scene.writer.titles(parked)).length === 2);
    return parked;
  }

  it("are dead letters too, in order among the others, and are replayed without replayParked", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    const parked = await parkTwo(scene);
    let broken = true;
    const bus = await scene.start({}, ({ n }) => (broken ? fail() : scene.seen.push(n)), front.options);
    const letters = await scene.letters(bus, 3);
    expect(numbersOf(letters)).toEqual([0, 1, 2]);
    expect(letters[0]).toMatchObject({ error: { name: "Parked", message: /NAK'ed/ }, event: { type: "Stepped" } });
    expect(numbersOf(await bus.deadLetters(GROUP).list({ after: letters[0]?.id }))).toEqual([1, 2]);
    expect(await bus.deadLetters(GROUP).list({ after: letters[2]?.id })).toEqual([]);
    expect((await statsOf(bus, GROUP)).dead).toBe(3);

    broken = false;
    expect(await bus.deadLetters(GROUP).replay("all")).toBe(3);
    await untilSettled(bus, GROUP);
    expect(scene.seen).toEqual([0, 1, 2]);
    expect([await scene.writer.titles(parked), (await statsOf(bus, GROUP)).dead]).toEqual([[], 0]);
    expect(front.requests.join()).not.toContain("replayParked");
  });

  it.each(["a stream", "links"])("are replayed with their positions in the source, which holds %s", async (kind) => {
    await using scene = await Scene.set();
    const { stream, subscription, writer } = scene;
    const target = kind === "links" ? `${stream}-target` : stream;
    await scene.write([0, 1, 2], "k", target);
    if (kind === "links") await writer.link(stream, [`2@${target}`, `0@${target}`, `1@${target}`]);
    await scene.subscribe({ resolveLinktos: true });
    await until(async () => (await scene.info()).readBufferCount === 3);
    await writer.park(stream, subscription, 2);
    const positions: string[] = [];
    const bus = await scene.start({ concurrency: 1 }, (_, { raw }) => {
      const { positionEventNumber, positionStreamId, linkMetaData = "" } = raw as EventStoreEntry;
      positions.push(`${positionEventNumber}@${positionStreamId}${linkMetaData}`);
    });
    await until(async () => positions.length === 1 && (await statsOf(bus, GROUP)).dead === 2);
    await bus.deadLetters(GROUP).replay("all");
    await until(() => positions.length === 3);
    expect(positions).toEqual([2, 0, 1].map((number) => `${number}@${stream}`));
  });

  it("are still listed, and can be dropped, once the events themselves are deleted", async () => {
    await using scene = await Scene.set();
    await parkTwo(scene);
    await scene.writer.truncate(scene.stream, 1);
    const bus = scene.define();
    await bus.setup();
    const letters = await bus.deadLetters(GROUP).list();
    expect(letters.map(({ event }) => event.type)).toEqual(["$>", "Stepped"]);
    expect(await bus.deadLetters(GROUP).drop(letters.map(({ id }) => id))).toBe(2);
  });

  it("are left out, with one report, for a user who may not read them", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    await parkTwo(scene);
    front.intercept = (request) => (request.includes("-parked") ? { status: 401, statusText: "No" } : undefined);
    const bus = await scene.start({}, fail, front.options);
    expect(numbersOf(await scene.letters(bus, 1))).toEqual([2]);
    expect(scene.rig.errors.filter(({ message }) => message.includes("left out"))).toHaveLength(1);
  });
});
