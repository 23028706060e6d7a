import { afterEach, beforeEach, expect, it, vi } from "vitest";
import { Lease } from "../../src/kit/membership/lease.ts";
import type { StateStore } from "../../src/port/driver.ts";

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

/** Two groups on one connection, of which the first has missed its heartbeat, and a group on another. */
async function withOneOverdue() {
  const stateStore = { leaseTime: 6000 } as StateStore;
  const lapsed = vi.fn();
  const leases = [
    new Lease(stateStore, lapsed),
    new Lease(stateStore, () => {}),
    new Lease({ ...stateStore }, () => {}),
  ] as const;
  const [late, ...punctual] = leases;
  const pass = async (seconds: number) => {
    for (let second = 0; second < seconds; second++) {
      await vi.advanceTimersByTimeAsync(1000);
      for (const lease of punctual) lease.renew(performance.now());
    }
  };
  late.renew(performance.now());
  await pass(3);
  const resumed = vi.fn();
  void leases[1].renewal()?.then(resumed);
  const held = () => leases.map((lease) => lease.renewal() !== undefined);
  return { late, pass, held, lapsed, resumed };
}

it("a late heartbeat holds back the handlers of all the connection's groups, until it is stored", async () => {
  const { late, pass, held, resumed } = await withOneOverdue();
  expect(held()).toEqual([true, true, false]);
  late.renew(performance.now());
  await pass(1);
  expect(held()).toEqual([false, false, false]);
  expect(resumed).toHaveBeenCalledOnce();
});

it("a lease that has lapsed holds back no other group", async () => {
  const { pass, held, lapsed, resumed } = await withOneOverdue();
  await pass(1);
  expect(lapsed).not.toHaveBeenCalled();
  await pass(1);
  expect([held(), lapsed.mock.calls.length, resumed.mock.calls.length]).toEqual([[true, false, false], 1, 1]);
});
