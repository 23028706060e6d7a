import { afterEach, beforeEach, expect, it, vi } from "vitest";
import { BrokerClock } from "../../src/kit/broker-clock.ts";

const HOUR = 3_600_000;

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

const step = (by: number) => vi.setSystemTime(Date.now() + by);

/** Of a broker on this machine. */
function clockBeside() {
  const clock = new BrokerClock();
  clock.set(Date.now());
  void clock.keep(async () => clock.observe(Date.now(), performance.now()), HOUR, new AbortController().signal);
  return clock;
}

it.each([HOUR, -HOUR])("a step of the whole machine by %d ms is followed, and ages no event", async (by) => {
  const clock = clockBeside();
  const before = Date.now();
  await vi.advanceTimersByTimeAsync(5000);
  step(by);
  const unread = Date.now();
  expect(clock.ageOf(before)).toBeLessThanOrEqual(5000);
  expect(clock.ageOf(unread)).toBe(0);
  expect(clock.ago(60_000)).toBeLessThan(Math.min(before, unread));

  await vi.advanceTimersByTimeAsync(1000);
  const after = Date.now();
  await vi.advanceTimersByTimeAsync(4000);
  expect([clock.now(), clock.stepped]).toEqual([Date.now(), by]);
  expect([clock.ageOf(before), clock.ageOf(after)]).toEqual([by > 0 ? 10_000 : 0, 4000]);
  expect(clock.ageOf(unread)).toBeLessThanOrEqual(5000);
  expect(clock.ago(60_000)).toBeLessThan(Math.min(before, unread));
  expect(clock.ago(4000)).toBe(after);
});

it("a host that is wrong from the start is no step, so old events keep their age", () => {
  const clock = new BrokerClock();
  clock.observe(Date.now() + HOUR, performance.now());
  expect(clock.ageOf(Date.now())).toBe(HOUR);
});

it("a slow answer does not put the clock back", () => {
  const clock = clockBeside();
  const [stamp, sentAt] = [Date.now(), performance.now()];
  vi.advanceTimersByTime(5000);
  clock.observe(stamp, sentAt);
  expect(clock.now()).toBe(Date.now());
});
