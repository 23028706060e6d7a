/** What the Redis fixture holds beside the parked keys: unkeyed and delayed events, in a second namespace. */
import assert from "node:assert/strict";
import { createBus, RetryableError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { Keyed, Loose, type Step, statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { redis } from "../../src/transports/redis/index.ts";

const busAt = (url: string) =>
  createBus({ transport: redis(url), namespace: "Rest", service: "checkout", partitions: 1, hooks: { onError() {} } });

export async function fillRedisRest(url: string) {
  await using bus = busAt(url);
  let calls = 0;
  bus.group("Audit.v2").on("step.*", (step, { signal }) => {
    calls++;
    if ((step as Step).key === "retried") throw new RetryableError("Not yet", { delay: 600_000 });
    return (step as Step).key === "returned" && sleep(600_000, signal);
  });
  await bus.start();
  for (const key of ["settled", "returned", "retried"]) await bus.publish(Loose, { key, n: 1 });
  await until(async () => calls === 3 && (await statsOf(bus, "Audit.v2")).backlog === 2);
  await bus.publish(Keyed, { key: "größe", n: 1 }, { delay: 600_000 });
  await bus.stop({ timeout: 500 });
  await using publisher = busAt(url);
  await publisher.send("Audit.v2", Loose, { key: "sent", n: 1 });
}

export async function expectRedisRestOpens(url: string) {
  await using bus = busAt(url);
  const heard: string[] = [];
  bus.group("Audit.v2").on("step.*", (step, { attempt }) => heard.push(`${(step as Step).key} ${attempt}`));
  await bus.start();
  await until(
    () => heard.length >= 4,
    () => heard,
  );
  await untilSettled(bus, "Audit.v2");
  assert.deepEqual(heard.sort(), ["größe 1", "retried 2", "returned 1", "sent 1"]);
}
