import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import { latch, range, statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { streamOf } from "../../src/transports/eventstore/index.ts";
import { Child } from "../support/child.ts";
import { byKey, GROUP, Scene, type Step, Stepped } from "./scene.ts";
import type { Orders, Report } from "./worker.ts";

async function worker(scene: Scene, orders: Pick<Orders, "work" | "limit">) {
  const place = { url: scene.url, namespace: scene.rig.namespace, stream: scene.stream };
  const child = new Child<Report>(new URL("worker.ts", import.meta.url), { ...place, ...orders });
  scene.keep(child);
  await until(
    () => child.reports.some(({ what }) => what === "ready"),
    () => child.stderr,
  );
  return child;
}

function stepsOf(child: Child<Report>, wanted: Report["what"]) {
  return child.reports.filter(({ what }) => what === wanted) as unknown as Step[];
}

const numbersOf = (steps: Step[]) => steps.map(({ n }) => n);

function writeSteps(scene: Scene, steps: Step[]) {
  return scene.writer.append(
    scene.stream,
    steps.map((data) => ({ eventType: "Stepped", data })),
  );
}

describe.concurrent("a group with a key", () => {
  it("applies 400 tickets of three events in order, in two processes, one of which is killed midway", async () => {
    await using scene = await Scene.set();
    const tickets = range(400).map((index) => `${scene.stream}-${index}`);
    for (const ticket of tickets) await scene.write([1, 2, 3], ticket, ticket);
    const first = await worker(scene, { work: 20, limit: 600 });
    const second = await worker(scene, { work: 5 });
    // As in a category stream. A ticket's events are next to each other, so only lanes keep them apart.
    await scene.writer.link(
      scene.stream,
      tickets.flatMap((ticket) => range(3).map((number) => `${number}@${ticket}`)),
    );
    await until(() => stepsOf(first, "done").length === 600);
    await first.kill();
    expect(stepsOf(second, "start")).toEqual([]);
    await untilSettled(scene.rig.bus(), GROUP);
    second.tell("stop");
    await second.exited;

    const reports = [...first.reports, ...second.reports].filter((report) => report.what !== "ready");
    for (const ticket of tickets) {
      let applied = 0;
      for (const { what, n } of reports.filter(({ key }) => key === ticket)) {
        if (what === "start") expect(n, ticket).toBeLessThanOrEqual(applied + 1);
        else applied = n;
      }
      expect(applied, ticket).toBe(3);
    }
    expect(second.exit).toBe(0);
    expect(stepsOf(second, "done").length).toBeGreaterThanOrEqual(600);
  });

  it.each([0, 6500])("resumes at the first unfinished event when replaced %i ms after a crash", async (pause) => {
    await using scene = await Scene.set();
    await scene.write([1, 2, 3, 4, 5]);
    const crashing = await worker(scene, { work: 0, limit: 0 });
    await until(() => stepsOf(crashing, "start").length > 0);
    await crashing.kill();
    await scene.write([6, 7]);
    await sleep(pause);
    await untilSettled(await scene.start({ key: streamOf }), GROUP);
    expect(scene.seen).toEqual(range(7, 1));
  });

  it("aborts the handler of an instance that was frozen past its lease, which then undoes nothing", async () => {
    await using scene = await Scene.set();
    await scene.write([1, 2, 3]);
    const frozen = await worker(scene, { work: 0, limit: 0 });
    await until(() => stepsOf(frozen, "start").length > 0);
    frozen.freeze();
    const successor = await scene.start({ key: streamOf });
    await untilSettled(successor, GROUP);
    frozen.thaw();
    await until(() => stepsOf(frozen, "aborted").length > 0);
    await until(async () => (await statsOf(successor, GROUP)).instances === 2);
    await successor.stop();
    await scene.write([4]);
    await until(() => stepsOf(frozen, "start").length > 1);
    expect(scene.seen).toEqual([1, 2, 3]);
    expect(numbersOf(stepsOf(frozen, "start"))).toEqual([1, 4]);
  });

  it("holds back one stuck key alone, and a successor takes it up with its attempts", async () => {
    await using scene = await Scene.set();
    let stuck = true;
    const attempts: number[] = [];
    const others = new Set<string>();
    const handler = ({ key, n }: Step, { attempt }: { attempt: number }) => {
      if (key !== "A") return others.add(key);
      if (n === 0) attempts.push(attempt);
      if (stuck) throw new Error("not yet");
      return scene.seen.push(n);
    };
    await writeSteps(scene, [
      ...range(300).map((n) => ({ key: "A", n })),
      ...range(100).map((n) => ({ key: `k${n}`, n })),
    ]);
    const options = { ...byKey, retry: { attempts: Infinity, delay: () => 300 } };
    const first = await scene.start(options, handler);
    const second = await scene.start(options, handler);
    await until(() => others.size === 100 && attempts.length > 1);
    expect(await statsOf(first, GROUP)).toEqual({ backlog: 300, dead: 0, instances: 2 });
    await first.stop();
    expect(scene.seen).toEqual([]);
    stuck = false;
    await untilSettled(second, GROUP);
    expect(scene.seen).toEqual(range(300));
    expect(attempts).toEqual(range(attempts.length, 1));
  });

  it("never overlaps, reorders or repeats a key as instances join and leave", async () => {
    await using scene = await Scene.set();
    const log = new Map<string, string[]>(range(8).map((index) => [`k${index}`, []]));
    const workers = new Set<number>();
    const handlerOf = (id: number) => async (step: Step) => {
      workers.add(id);
      log.get(step.key)?.push(`start ${step.n}`);
      await sleep(30);
      log.get(step.key)?.push(`end ${step.n}`);
    };
    const write = (round: number) =>
      writeSteps(
        scene,
        range(10, 10 * round).flatMap((n) => [...log.keys()].map((key) => ({ key, n }))),
      );
    let owner = await scene.start(byKey, handlerOf(0));
    for (const round of range(3)) {
      const next = await scene.start(byKey, handlerOf(round + 1));
      await write(round);
      await until(() => workers.has(round));
      await owner.stop();
      owner = next;
    }
    await untilSettled(owner, GROUP);
    const inOrder = range(30).flatMap((n) => [`start ${n}`, `end ${n}`]);
    for (const entries of log.values()) expect(entries).toEqual(inOrder);
  });

  it("runs many keys at once", async () => {
    await using scene = await Scene.set();
    const gate = latch();
    await writeSteps(
      scene,
      range(200).map((n) => ({ key: `k${n >> 1}`, n })),
    );
    await scene.start({ ...byKey, concurrency: 100 }, ({ n }) => scene.seen.push(n) && gate.opened);
    await scene.untilSeen(100);
    expect(scene.seen.toSorted((a, b) => a - b)).toEqual(range(100).map((n) => 2 * n));
    gate.open();
  });

  it("applies versions in order through the gate, though more come early than it can hold", async () => {
    await using scene = await Scene.set();
    const count = 2200;
    await scene.write([...range(count - 1, 2), 1, 1]);
    const gate = { currentVersion: () => scene.seen.at(-1), firstVersion: 1 };
    const bus = await scene.rig.instance((bus) =>
      bus
        .group(GROUP, { ...byKey, external: scene.stream, from: "beginning" })
        .on(Stepped, ({ n }) => scene.seen.push(n), gate),
    );
    await scene.untilSeen(count);
    await untilSettled(bus, GROUP);
    expect(scene.seen).toEqual(range(count, 1));
    expect((await statsOf(bus, GROUP)).dead).toBe(0);
  });

  it("reads on past a trimmed start, and reports what was trimmed before it was read", async () => {
    await using scene = await Scene.set();
    await scene.write(range(100));
    await scene.writer.truncate(scene.stream, 98);
    const first = await scene.start(byKey);
    await untilSettled(first, GROUP);
    await first.stop();
    expect(scene.rig.errors).toEqual([]);
    await scene.write(range(50, 100));
    await scene.writer.truncate(scene.stream, 149);
    await untilSettled(await scene.start(byKey), GROUP);
    expect(scene.seen).toEqual([98, 99, 149]);
    await scene.untilError("RESOURCE_LOST", /Skipped 49 /);
  });
});
