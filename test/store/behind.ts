import { afterAll, beforeAll, expect, it } from "vitest";
import { type Bus, defineEvent, LanebusError, memory } from "../../src/index.ts";
import { Keyed, keysNamed, latch, range, type Step, until } from "../../src/testing/conformance/rig.ts";
import type { Broker } from "../support/broker.ts";
import { Child } from "../support/child.ts";
import type { PostgresServer } from "../support/postgres-server.ts";
import { TcpProxy } from "../support/proxy.ts";
import { expectDeletedGroupsIdsDoNotCount, expectIdsBeforeResetDoNotCount } from "./deleted-group.ts";
import { Desk, firstArrivals, numbers } from "./desk.ts";
import { expectTicketingPasses } from "./run-ticketing.ts";
import { expectSagaSurvivesHandovers } from "./sagas.ts";
import { type Append, eventIn, slowly, tap } from "./tap.ts";
import { expectExactTransfers, TRANSFERS, TRANSFERS_TIMEOUT } from "./transfers.ts";

const Padded = defineEvent<Step & { pad: string }>("step.padded", { key: (step) => step.key });

/** For a broker that takes messages of `limit` bytes at most. */
export async function expectOversizedAreKept(desk: Desk, limit: number) {
  const heard = await desk.listen();
  const bus = desk.bus();
  const pads = ["x".repeat(limit / 2), "é".repeat(limit / 2), "x".repeat(limit * 10), ""];
  await desk.commit(async (tx) => {
    for (const [n, pad] of pads.entries()) await bus.publish(Padded, { key: "a", n, pad }, { tx });
  });
  await desk.untilRelayed();
  await until(() => heard.length === 2);
  expect(heard).toMatchObject([0, 3].map((n) => ({ n, pad: pads[n] })));
  const refusal = { code: "EVENT_TOO_LARGE", message: expect.stringMatching(/is \d+ bytes.*limit is \d+/) };
  expect(desk.errors).toMatchObject([refusal, refusal]);
  expect(await bus.refused().list()).toMatchObject([1, 2].map((n) => ({ event: { data: { n, pad: pads[n] } } })));
}

/** The outbox in front of a real broker. With `alone`, the transfers use the store's database as the broker. */
export function itRelaysTo(launch: () => Promise<Broker>, db: { server: PostgresServer }, { alone = false } = {}) {
  let broker: Broker;
  beforeAll(async () => {
    broker = await launch();
  });
  afterAll(() => broker?.dispose());

  it.concurrent("counts no inbox id from before a reset", async () => {
    await using desk = await Desk.on(db.server, broker.transport());
    await expectIdsBeforeResetDoNotCount(desk);
  });

  it.concurrent("loses and doubles no step or timer while a saga's instances are cut short", async () => {
    await using desk = await Desk.on(db.server, broker.transport());
    await expectSagaSurvivesHandovers(desk);
  });

  it.concurrent("counts no inbox id of a deleted group", async () => {
    await using desk = await Desk.on(db.server, broker.transport());
    await expectDeletedGroupsIdsDoNotCount(desk);
  });

  it.concurrent.skipIf(alone)(
    "starts while the broker is out of reach, and stays ready through another outage",
    async () => {
      await using proxy = await TcpProxy.to(broker);
      await using desk = await Desk.on(db.server, broker.transport(proxy.url));
      const cutOff = () => {
        proxy.cut();
        proxy.swallow({ newOnesToo: true });
      };
      cutOff();
      const heard: Step[] = [];
      const define = (bus: Bus) => bus.group("g", { inbox: true }).on(Keyed, (step) => heard.push(step));
      const bus = await desk.instance(define, { tolerateOutage: true, partitions: 1 });
      for (const n of [1, 2]) {
        await until(() => !bus.health().ok);
        await desk.commitStep(bus, "a", n);
        expect(bus.health()).toMatchObject({ ok: false, ready: true });
        proxy.cut();
        await until(() => heard.length === n && bus.health().ok);
        await desk.untilRelayed();
        if (n === 1) cutOff();
      }
      expect(numbers(heard)).toEqual([1, 2]);
    },
  );

  it.concurrent.skipIf(alone)("lets another key pass 5,000 rows of one", async () => {
    await using desk = await Desk.on(db.server, broker.transport());
    const heard = await desk.listen();
    await desk.stockRun("busy", 5000);
    await desk.stock(["quiet"], 2);
    await desk.instance(() => {}, { transport: tap(broker.transport(), slowly) });
    const of = (key: string) => numbers(heard.filter((step) => step.key === key));
    await until(() => of("quiet").length === 2 && of("busy").length > 10);
    expect(await desk.count("lanebus.outbox")).toBeGreaterThan(1000);
    expect([of("quiet"), of("busy")]).toEqual([[1, 2], range(of("busy").length, 1)]);
  });

  it.concurrent.each(["SIGKILL", "SIGSTOP"])(
    "keeps order when a send fails, and a relay gets %s before it deletes",
    async (signal) => {
      await using desk = await Desk.on(db.server, broker.transport());
      const heard = await desk.listen();
      const keys = keysNamed(10);
      const writer = desk.bus({ transport: desk.outOfReach });
      const commit = async (steps: number[]) => {
        for (const n of steps) for (const key of keys) await desk.commitStep(writer, key, n);
      };
      await commit(range(50, 1));
      const plan = { broker: broker.url, database: desk.url, namespace: desk.namespace, signal };
      await using doomed = new Child<string>(new URL("./relay-program.ts", import.meta.url), plan);
      await until(
        () => doomed.reports.includes("sent"),
        () => doomed.stderr,
      );
      expect(await desk.count("lanebus.outbox")).toBe(500);

      let failures = 0;
      const isVictim = ({ key, n }: Step) => key === "k4" && n === 30;
      const failOnce: Append = async (batch, real) => {
        const index = failures === 0 ? batch.findIndex((event) => isVictim(eventIn(event).data)) : -1;
        if (index < 0) return real.append(batch);
        failures++;
        const error = new LanebusError("UNAVAILABLE", "Lost on the way.");
        if (real.batching.atomic) throw error;
        return (await real.append(batch.toSpliced(index, 1))).toSpliced(index, 0, error);
      };
      await Promise.all(range(2).map(() => desk.instance(() => {}, { transport: tap(broker.transport(), failOnce) })));
      await commit(range(40, 51));
      await desk.untilRelayed();
      if (signal === "SIGSTOP") {
        doomed.thaw();
        await until(
          () => doomed.reports.includes("awake"),
          () => doomed.stderr,
        );
      }
      await commit(range(10, 91));

      await until(() => heard.filter(({ n }) => n === 100).length >= keys.length);
      expect(failures).toBe(1);
      expect(firstArrivals(heard)).toEqual(Object.fromEntries(keys.map((key) => [key, range(100, 1)])));
      expect(new Set(heard.map(({ id }) => id)).size).toBe(1000);
      for (const key of keys) {
        const steps = numbers(heard.filter((step) => step.key === key));
        expect(
          steps.filter((n, index) => n > (steps[index - 1] ?? 0) + 1),
          `skips in ${steps}`,
        ).toEqual([]);
      }
    },
  );

  it.concurrent.each(["hangs", "fails"])("stores no late repeat of a send that %s", async (fate) => {
    await using desk = await Desk.on(db.server, broker.transport());
    const heard = await desk.listen();
    const thaw = latch();
    let late: Promise<unknown> | undefined;
    const secondIsLate: Append = (batch, real) => {
      if (late || !batch.some((event) => eventIn(event).data.n === 2)) return real.append(batch);
      const sending = thaw.opened.then(() => real.append(batch));
      late = sending.catch(() => {});
      return fate === "hangs" ? sending : Promise.reject(new Error("reset"));
    };
    const bus = await desk.instance(() => {}, { transport: tap(broker.transport(), secondIsLate) });
    await desk.commitStep(bus, "a", 1);
    await desk.untilRelayed();
    await desk.commitStep(bus, "a", 2);
    await until(() => late !== undefined);
    await desk.commitStep(await desk.instance(() => {}), "a", 3);
    await until(() => heard.length === 3);
    thaw.open();
    await late;
    await desk.commitStep(bus, "a", 4);
    await until(() => heard.at(-1)?.n === 4);
    expect(numbers(heard)).toEqual([1, 2, 3, 4]);
  });

  it.concurrent("counts an event's time in the outbox towards its ttl", async () => {
    await using desk = await Desk.on(db.server, broker.transport());
    const lags = new Map<number, number | undefined>();
    const define = (bus: Bus) => bus.group("g").on(Keyed, ({ n }, { lag }) => lags.set(n, lag));
    const consumer = await desk.instance(define, { store: undefined });
    const writer = desk.bus({ transport: desk.outOfReach });
    await desk.commit(async (tx) => {
      await writer.publish(Keyed, { key: "a", n: 1 }, { tx, ttl: 60_000 });
      await writer.send("g", Keyed, { key: "a", n: 2 }, { tx, ttl: 60_000 });
      await writer.publish(Keyed, { key: "a", n: 3 }, { tx, ttl: 600_000 });
    });
    await desk.rows("UPDATE lanebus.outbox SET due_at = due_at - interval '2 minutes'");
    await desk.instance(() => {});
    await until(() => lags.has(3));
    expect([...lags.keys()]).toEqual([3]);
    expect(lags.get(3)).toBeGreaterThan(115_000);
    expect(consumer.health().groups[0]?.expired).toBe(2);
  });

  it("keeps its events, in order, while the broker is full", async () => {
    await using desk = await Desk.on(db.server, broker.transport());
    const heard = await desk.listen();
    const bus = desk.bus({ publishTimeout: 100 });
    await desk.commitStep(bus, "a", 1);
    await until(() => heard.length === 1);
    await desk.untilRelayed();
    const lift = await broker.raiseAlarm?.(desk.namespace);
    for (const n of range(9, 2)) await desk.commitStep(bus, "a", n);
    await until(
      () => /full|alarm|blocked/.test(bus.health().problems.join()),
      () => bus.health(),
    );
    const { outbox } = await desk.bus({ transport: memory() }).stats().finally(lift);
    expect(outbox?.refused).toBe(0);
    expect(outbox?.depth).toBeGreaterThan(0);
    await until(() => heard.at(-1)?.n === 10);
    expect(firstArrivals(heard)).toEqual({ a: range(10, 1) });
  });

  it("runs the ticketing example", () => expectTicketingPasses(db.server, broker.url));

  it(
    `leaves balances exact after ${TRANSFERS} transfers, with kills and a database crash`,
    () => expectExactTransfers(db.server, alone ? undefined : broker.url),
    TRANSFERS_TIMEOUT,
  );
}
