import { expect, it, vi } from "vitest";
import type { Step } from "../../src/testing/conformance/rig.ts";
import {
  fail,
  Keyed,
  keysNamed,
  Loose,
  newBus,
  publishSteps,
  range,
  refuses,
  started,
  statusOf,
  tick,
  useRig,
  wait,
} from "./rig.ts";

useRig();

const rateLimit = { max: 3, per: 1000 };

function stopwatch() {
  const start = Date.now();
  const times: number[] = [];
  return { times, mark: () => times.push(Date.now() - start) };
}

it.each([Keyed, Loose])("starts max calls of $type in each period, and no fewer", async (event) => {
  const { times, mark } = stopwatch();
  const bus = await started((bus) => bus.group("g", { rateLimit }).on(event, mark));
  await publishSteps(bus, keysNamed(4), 2, event);
  await tick(5000);
  expect(times).toEqual([0, 0, 0, 1000, 1000, 1000, 2000, 2000]);
});

it("slides its window, and counts from the handler's start, however slow the filter", async () => {
  const { times, mark } = stopwatch();
  const filter = ({ data }: { data: Step }) => wait(data.n <= 3 ? 900 : 0).then(() => true);
  const bus = await started((bus) => bus.group("g", { rateLimit }).on(Loose, mark, { filter }));
  await publishSteps(bus, ["a"], 9, Loose);
  await tick(5000);
  expect(times).toHaveLength(9);
  for (const at of range(6)) expect((times[at + 3] as number) - (times[at] as number)).toBeGreaterThanOrEqual(1000);
});

it("counts retries, and not filtered events", async () => {
  const { times, mark } = stopwatch();
  const options = { rateLimit, retry: { attempts: 5, delay: () => 1 } };
  const bus = await started((bus) =>
    bus.group("g", options).on(Keyed, () => mark() && fail(), { filter: ({ data }) => data.n === 50 }),
  );
  await publishSteps(bus, ["a"], 50);
  await tick(3000);
  expect(times).toEqual([0, 1, 2, 1000, 1001]);
});

it("counts a batch as one call, and fills it while it waits", async () => {
  const sizes: number[] = [];
  const bus = await started((bus) =>
    bus
      .group("g", { rateLimit: { max: 1, per: 1000 } })
      .onBatch(Keyed, (steps) => sizes.push(steps.length), { wait: 0 }),
  );
  for (const key of keysNamed(6)) await bus.publish(Keyed, { key, n: 1 }).then(() => tick(100));
  await tick(1000);
  expect(sizes).toEqual([1, 5]);
});

it("does not starve unkeyed events behind a keyed backlog", async () => {
  let loose = 0;
  const bus = await started((bus) =>
    bus
      .group("g", { rateLimit })
      .on(Keyed, () => {})
      .on(Loose, () => loose++),
  );
  await publishSteps(bus, keysNamed(5), 100);
  await tick(1500);
  await publishSteps(bus, ["a"], 5, Loose);
  await tick(15_000);
  expect(loose).toBe(5);
});

it("stops at once with events waiting, and leaves no timer", async () => {
  const bus = await started((bus) => bus.group("g", { rateLimit: { max: 1, per: 86_400_000 } }).on(Keyed, () => {}));
  await publishSteps(bus, keysNamed(5), 1);
  await tick(10);
  await bus.stop();
  await tick(20_000);
  expect([statusOf(bus)?.handled, vi.getTimerCount()]).toEqual([1, 0]);
});

it.each([{ max: 1 }, { per: 1 }, { max: 0, per: 1 }, { max: 1, per: 0 }, 5])("refuses %j", (rateLimit) =>
  refuses(() => newBus().group("g", { rateLimit } as never), "INVALID_OPTION", /rateLimit/),
);

it("goes on with unkeyed events after a pause that ends while the limit is spent", async () => {
  const bus = newBus();
  const group = bus.group("g", { rateLimit }).on(Loose, () => {});
  await bus.start();
  await publishSteps(bus, keysNamed(9), 1, Loose);
  await tick(100);
  await group.pause();
  await group.resume();
  await tick(2000);
  expect(statusOf(bus).handled).toBe(9);
});
