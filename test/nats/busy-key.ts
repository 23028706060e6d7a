import { expect } from "vitest";
import { type Bus, defineEvent } from "../../src/index.ts";
import { newToken } from "../../src/support/token.ts";
import { Keyed, publishSteps, type Rig, range, type Step, until } from "../../src/testing/conformance/rig.ts";
import { NatsLog } from "../../src/transports/nats/driver.ts";
import { resolveOptions } from "../../src/transports/nats/options.ts";
import { Names } from "../../src/transports/nats/storage/names.ts";
import { withClient } from "../support/nats-broker.ts";

export const Padded = defineEvent<Step & { pad: string }>("step.padded", { key: (step) => step.key });

export function limitEventSize(url: string, namespace: string, max_msg_size: number) {
  return withClient(url, (jsm) => jsm.streams.update(new Names(namespace).stream("events"), { max_msg_size }));
}

/** The broker must refuse an event of `size` bytes once `limit` has run, and take small ones. */
export async function expectRunStopsAtRefusal(url: string, namespace: string, size: number, limit?: () => unknown) {
  const settings = { namespace, service: "test", partitions: undefined, retention: undefined, report() {} };
  const log = await NatsLog.open(resolveOptions(url), settings);
  const send = (bodies: string[]) => {
    const address = { type: "t", partition: 0, to: undefined, delay: undefined, note: undefined };
    return log.appendRun(bodies.map((body) => ({ ...address, body, token: newToken() })));
  };
  await limit?.();
  const counts = [await send(["1", "2", "3"]), await send(["4", "5", "6".repeat(size), "7", "8"])] as const;
  await log.close();
  await withClient(url, async (jsm, nc) => {
    const { state } = await jsm.streams.info(new Names(namespace).stream("events"));
    const hasRuns = Number(nc.info?.version.split(".")[1]) >= 12;
    expect(counts).toEqual(hasRuns ? [3, nc.info?.cluster ? 0 : 2] : [0, 0]);
    expect(state.messages).toBe(counts[0] + counts[1]);
  });
}

export async function expectBusyKeysPassRefusalsAndEachOther(rig: Rig, url: string) {
  const heard: Step[] = [];
  const hear = (step: unknown) => heard.push(step as Step);
  const first = await rig.instance((bus: Bus) => bus.group("g").on(Keyed, hear).on(Padded, hear), { partitions: 1 });
  const second = await rig.instance(() => {});
  await limitEventSize(url, rig.namespace, 2000);
  const isLarge = (n: number) => n === 5 || n === 100 || n === 600;
  const [results] = await Promise.all([
    Promise.allSettled(
      range(1000, 1).map((n) => first.publish(Padded, { key: "a", n, pad: isLarge(n) ? "x".repeat(3000) : "" })),
    ),
    publishSteps(second, ["b"], 1000),
  ]);
  const refusals = results.flatMap((result, index) => ("reason" in result ? [[index + 1, result.reason.code]] : []));
  expect(refusals).toEqual([5, 100, 600].map((n) => [n, "BROKER_FULL"]));
  const of = (key: string) => heard.filter((step) => step.key === key).map(({ n }) => n);
  await until(() => of("a").includes(1000) && of("b").includes(1000));
  expect([of("a"), of("b")]).toEqual([range(1000, 1).filter((n) => !isLarge(n)), range(1000, 1)]);
}
