import { setTimeout as sleep } from "node:timers/promises";
import { expect, it, vi } from "vitest";
import { defineEvent, LanebusError, memory } from "../../src/index.ts";
import { endsWithin } from "../../src/support/time.ts";
import { Keyed, keysNamed, latch, range, type Step, until } from "../../src/testing/conformance/rig.ts";
import { QUERY_TIMEOUT } from "../../src/transports/postgres/client/pool.ts";
import { postgres, postgresStore } from "../../src/transports/postgres/index.ts";
import { fromUrl } from "../../src/url.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { TcpProxy } from "../support/proxy.ts";
import { describeWith } from "../support/requires.ts";
import { Desk, firstArrivals, numbers, usePostgres } from "./desk.ts";
import { type Append, eventIn, tap, unreachable } from "./tap.ts";

const Padded = defineEvent<Step & { pad: string }>("step.padded", { key: (step) => step.key });
const NOT_ATOMIC = { batching: { size: 64, parallel: 4, atomic: false } };
/** After a write, a relay doubles its pause from 2 ms until it is idle. */
const ROUNDS_UNTIL_IDLE = 9;
const passOn: Append = (batch, real) => real.append(batch);

function refusing(judge: (step: Step) => LanebusError | undefined): Append {
  return async (batch, real) => {
    const errors = batch.map((event) => judge(eventIn(event).data));
    await real.append(batch.filter((_, index) => !errors[index]));
    return errors;
  };
}

describeWith("postgres", postgresPath, "the relay", () => {
  const db = usePostgres();

  it.concurrent.each(["UNAVAILABLE", "BROKER_FULL", "ACCESS_DENIED"] as const)(
    "holds a key, and only that key, behind an event that meets %s",
    async (code) => {
      const broker = memory();
      await using desk = await Desk.on(db.server, broker);
      const heard = await desk.listen();
      const of = (key: string) => numbers(heard.filter((step) => step.key === key));
      await desk.stock(["a", "b"], 6);
      let failing = true;
      let refusals = 0;
      const append = refusing(({ key, n }) => {
        if (!failing || key !== "a" || n !== 3) return undefined;
        refusals++;
        return new LanebusError(code, "No.");
      });
      const bus = await desk.instance(() => {}, { transport: tap(broker, append, NOT_ATOMIC), publishTimeout: 50 });
      await until(() => of("b").length === 6 && !bus.health().ok && refusals >= 2);
      expect(of("a")).toEqual([1, 2]);
      expect((await bus.stats()).outbox).toMatchObject({ depth: 4, refused: 0 });
      failing = false;
      await until(() => of("a").length === 6 && bus.health().ok);
      expect([of("a"), of("b")]).toEqual([range(6, 1), range(6, 1)]);
      expect(desk.errors).toMatchObject([{ code }]);
    },
  );

  it.concurrent("is passed over while its broker hangs, and sends nothing stale when that ends", async () => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    await desk.stock(["a"], 5);
    const hang = latch();
    const hanging: Append = (batch, real) => real.append(batch).then((results) => hang.opened.then(() => results));
    const stuck = await desk.instance(() => {}, { transport: tap(broker, hanging, NOT_ATOMIC) });
    await until(() => heard.length === 1);
    await desk.instance(() => {});
    await desk.untilRelayed();
    hang.open();
    await desk.untilRounds(stuck, 1);
    await desk.commitStep(stuck, "a", 6);
    await until(() => heard.at(-1)?.n === 6);
    expect(numbers(heard)).toEqual([1, 1, 2, 3, 4, 5, 6]);
  });

  it.concurrent("deletes nothing once a successor has begun to send its rows again", async () => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    await desk.stock(["a"], 3);
    const [steppedBack, arrived] = [latch(), latch()];
    const session = postgresStore(desk.pool).session(desk.namespace, false);
    const settle = session.outbox.settle.bind(session.outbox);
    session.outbox.settle = (...args) => steppedBack.opened.then(() => settle(...args)).finally(arrived.open);
    await desk.instance(() => {}, { store: { session: () => session } });
    await until(() => heard.length === 3);
    let appends = 0;
    const secondFails: Append = async (batch, real) => {
      if (++appends !== 2) return real.append(batch);
      steppedBack.open();
      await arrived.opened;
      throw new LanebusError("BROKER_FULL", "No.");
    };
    const batching = { size: 1, parallel: 1, atomic: true };
    const successor = await desk.instance(() => {}, { transport: tap(broker, secondFails, { batching }) });
    await desk.untilRelayed();
    await desk.commitStep(successor, "a", 4);
    await until(() => heard.at(-1)?.n === 4);
    expect(numbers(heard)).toEqual([1, 2, 3, 1, 2, 3, 4]);
  });

  it.concurrent("lets one relay at a time have a target's rows, whatever other targets each serves", async () => {
    await using desk = await Desk.on(db.server, memory());
    const session = postgresStore(desk.pool).session(desk.namespace, false);
    const { outbox } = session;
    await session.ready();
    const draft = { type: "t", key: "a", to: undefined, delay: undefined, token: "1", body: "{}" };
    const tx = await desk.pool.connect();
    await tx.query("BEGIN");
    await outbox.write(tx, ["old"], draft);
    await tx.query("COMMIT").finally(() => tx.release());
    const lease = (holder: string, ...targets: [string, ...string[]]) => ({ holder, targets, duration: 60_000 });

    expect(await outbox.claim(lease("A", "old"))).toEqual(["A"]);
    expect(await outbox.claim(lease("B", "new", "old"))).toEqual([]);
    expect(await outbox.settle(lease("A", "old"), [], true)).toBe(true);
    expect(await outbox.claim(lease("C", "new", "old"))).toEqual(["C", "A"]);
    expect(await outbox.claim(lease("D", "old"))).toEqual([]);
    expect(await outbox.settle(lease("C", "new", "old"), [], true)).toBe(true);
    expect(await outbox.claim(lease("E", "old"))).toEqual(["E", "C"]);
  });

  it.concurrent("makes no key skip when the broker has forgotten only some of what it is sent again", async () => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    await desk.stock(["a"], 3);
    const remembered = new Set<string>();
    const dropsDuplicates: Append = async (batch, real) => {
      await real.append(batch.filter(({ token }) => !remembered.has(token) && remembered.add(token)));
      return batch.map(() => undefined);
    };
    const session = postgresStore(desk.pool).session(desk.namespace, false);
    vi.spyOn(session.outbox, "settle").mockImplementationOnce(async () => {
      remembered.delete([...remembered][0] as string);
      throw new LanebusError("UNAVAILABLE", "Lost on the way.");
    });
    const transport = tap(broker, dropsDuplicates, NOT_ATOMIC);
    const bus = await desk.instance(() => {}, { transport, store: { session: () => session } });
    await desk.untilRelayed();
    await desk.commitStep(bus, "a", 4);
    await until(() => heard.at(-1)?.n === 4);
    expect(numbers(heard)).toEqual([1, 1, 2, 3, 4]);
  });

  it.concurrent("leaves the work to others while its sends fail, however busy its own bus is", async () => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    const cutOff = desk.bus({ transport: tap(broker, () => Promise.reject(new Error("reset"))) });
    await desk.instance(() => {});
    let count = 0;
    await until(() => desk.commitStep(cutOff, "a", ++count).then(() => heard.length > 0));
    await until(() => heard.length === count);
    expect(numbers(heard)).toEqual(range(count, 1));
  });

  it.concurrent("lets one relay work at a time, so that none repeats an event", async () => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    const slow: Append = (batch, real) => sleep(5).then(() => real.append(batch));
    const buses = range(4).map(() => desk.bus({ transport: tap(broker, slow) }));
    await buses[0]?.setup();
    await Promise.all(
      keysNamed(4).map(async (key) => {
        for (const n of range(50, 1)) await desk.commitStep(buses[n % 4] as never, key, n);
      }),
    );
    await desk.untilRelayed();
    await until(() => heard.length >= 200);
    for (const key of keysNamed(4)) expect(numbers(heard.filter((step) => step.key === key))).toEqual(range(50, 1));
  });

  it.concurrent("keeps what the broker will never take, reports it once, and can replay or drop it", async () => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    const small = { transport: tap(broker, passOn, { maxEventSize: 2000 }) };
    const [bus, second] = [await desk.instance(() => {}, small), await desk.instance(() => {}, small)];
    await desk.commit(async (tx) => {
      await bus.publish(Padded, { key: "a", n: 1, pad: "é".repeat(1000) }, { tx });
      await bus.send("later", Keyed, { key: "a", n: 2 }, { tx });
      await bus.send("never", Keyed, { key: "a", n: 3 }, { tx });
      await bus.publish(Keyed, { key: "a", n: 4 }, { tx });
      const huge = bus.publish(Padded, { key: "a", n: 5, pad: "x".repeat(1_000_000) }, { tx });
      await expect(huge).rejects.toMatchObject({ code: "EVENT_TOO_LARGE" });
    });
    await desk.untilRelayed();
    await Promise.all([desk.untilRounds(bus, 2), desk.untilRounds(second, 2), until(() => heard.length > 0)]);
    expect(numbers(heard)).toEqual([4]);
    const codes = ["EVENT_TOO_LARGE", "UNKNOWN_GROUP", "UNKNOWN_GROUP"];
    expect(desk.errors).toMatchObject(
      codes.map((code) => ({ code, message: expect.stringContaining("bus.refused()") })),
    );
    expect((await bus.stats()).outbox).toEqual({ depth: 0, age: 0, delayed: 0, refused: 3 });
    expect(bus.health().ok).toBe(true);

    const refused = await bus.refused().list();
    const [large = "", later = "", never = ""] = refused.map(({ id }) => id);
    expect(refused).toMatchObject(codes.map((code, index) => ({ error: { code }, event: { data: { n: index + 1 } } })));
    expect(Math.abs(Date.now() - Date.parse(refused[0]?.refusedAt ?? ""))).toBeLessThan(600_000);
    expect(await bus.refused().list({ after: large, limit: 1 })).toMatchObject([{ id: later, group: "later" }]);
    expect(await desk.bus({ namespace: "other" }).refused().drop("all")).toBe(0);
    expect(await bus.refused().drop([never, "no such id"])).toBe(1);
    await expect(bus.refused().drop(never as never)).rejects.toMatchObject({ code: "INVALID_OPTION" });

    await Promise.all([bus.stop(), second.stop()]);
    const late = await desk.listen("later");
    expect(await (await desk.instance(() => {})).refused().replay("all")).toBe(2);
    await until(() => late.length === 2 && heard.length === 2);
    expect([numbers(heard), numbers(late)]).toEqual([
      [4, 1],
      [1, 2],
    ]);
  });

  it.concurrent("sets a refused event aside only once the broker has taken others", async () => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    await desk.stock(["a", "b"], 2);
    let closed = true;
    let refusals = 0;
    const append = refusing(({ key, n }) => {
      if (!closed && !(key === "a" && n === 1)) return undefined;
      refusals++;
      return new LanebusError("BROKER_REFUSED", "No.");
    });
    const bus = await desk.instance(() => {}, { transport: tap(broker, append, NOT_ATOMIC) });
    await until(() => refusals >= 6);
    expect((await bus.stats()).outbox).toMatchObject({ depth: 4, refused: 0 });
    closed = false;
    await until(() => heard.length === 3);
    expect(await bus.refused().list()).toMatchObject([{ event: { data: { key: "a", n: 1 } } }]);
  });

  it.concurrent.each([false, true])(
    "reads past a refused event whose key fills a read (atomic: %s)",
    async (atomic) => {
      const broker = memory();
      await using desk = await Desk.on(db.server, broker);
      const heard = await desk.listen();
      await desk.stock(["a"], 1002);
      const refusal = new LanebusError("BROKER_REFUSED", "No.");
      const judge = ({ key, n }: Step) => (key === "a" && n === 2 ? refusal : undefined);
      const whole: Append = (batch, real) =>
        batch.some((event) => judge(eventIn(event).data)) ? Promise.reject(refusal) : real.append(batch);
      const transport = atomic
        ? tap(broker, whole, { batching: { size: 64, parallel: 1, atomic } })
        : tap(broker, refusing(judge), NOT_ATOMIC);
      const bus = await desk.instance(() => {}, { transport });
      await until(() => desk.errors.length > 0);
      await desk.commitStep(bus, "b", 1);
      await until(() => heard.length === 1002);
      expect(firstArrivals(heard)).toEqual({ a: [1, ...range(1000, 3)], b: [1] });
      expect(await bus.refused().list()).toMatchObject([{ event: { data: { key: "a", n: 2 } } }]);
    },
  );

  it.concurrent.each([
    ["BROKER_REFUSED", false],
    ["BROKER_REFUSED", true],
    ["ACCESS_DENIED", false],
  ] as const)("reads past events that meet %s and alone fill a read (atomic: %s)", async (code, atomic) => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    await desk.stock(keysNamed(1100), 1);
    await desk.stock(["good"], 2);
    await using writer = desk.bus({ transport: desk.outOfReach });
    await desk.commitStep(writer, "k0", 2);
    const refusal = new LanebusError(code, "No.");
    const judge = ({ key, n }: Step) => (key !== "good" && n === 1 ? refusal : undefined);
    const whole: Append = (batch, real) =>
      batch.some((event) => judge(eventIn(event).data)) ? Promise.reject(refusal) : real.append(batch);
    const batching = { size: 64, parallel: 1, atomic };
    await desk.instance(() => {}, { transport: tap(broker, atomic ? whole : refusing(judge), { batching }) });
    await until(() => heard.length >= 2);
    expect(heard.slice(0, 2)).toMatchObject([1, 2].map((n) => ({ key: "good", n })));
  });

  it.concurrent("keeps the rows for PostgreSQL apart from those for another broker, however it was named", async () => {
    await using desk = await Desk.on(db.server);
    const [onBroker, onDatabase] = [await desk.listen(), await desk.listen("audit", { transport: fromUrl(desk.url) })];
    await desk.stock(["broker"], 1);
    await desk.stock(["database"], 1, { transport: unreachable(postgres({ pool: desk.pool })) });
    await until(() => onDatabase.length > 0);
    await desk.instance(() => {});
    await desk.untilRelayed();
    expect(onDatabase).toMatchObject([{ key: "database" }]);
    await until(() => onBroker.length > 0);
    expect(onBroker).toMatchObject([{ key: "broker" }]);
  });

  it.concurrent("repeats a row's token, and has PostgreSQL refuse a send that outlasts its lease", async () => {
    const url = await db.server.createDatabase();
    await using desk = new Desk(url, postgres(url));
    await desk.stock(["a"], 2);
    const thaw = latch();
    const tokens: string[][] = [];
    let late: Promise<unknown> | undefined;
    const firstHangs: Append = (batch, real) => {
      if (tokens.push(batch.map(({ token }) => token)) > 1) return real.append(batch);
      const sending = thaw.opened.then(() => real.append(batch));
      late = sending;
      return sending;
    };
    const transport = tap(postgres(url), firstHangs);
    await Promise.all(range(2).map(() => desk.instance(() => {}, { transport })));
    await desk.untilRelayed();
    thaw.open();
    await expect(late).rejects.toMatchObject({ code: "UNAVAILABLE", message: expect.stringContaining("too late") });
    expect(tokens[1]).toEqual(tokens[0]);
    expect(await desk.count("lanebus.events")).toBe(2);
  });

  it.concurrent("reads a backlog of large events a part at a time", async () => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    const depths = new Set<number>();
    const counting: Append = async (batch, real) =>
      depths.add(await desk.count("lanebus.outbox")) && real.append(batch);
    const bus = desk.bus({ transport: tap(broker, counting) });
    await desk.commit(async (tx) => {
      for (const n of range(12)) await bus.publish(Padded, { key: "a", n, pad: "x".repeat(999_000) }, { tx });
    });
    await until(() => heard.length === 12);
    expect(numbers(heard)).toEqual(range(12));
    expect(depths.size).toBeGreaterThan(1);
  });

  it.concurrent("reads less at a time when a full read outlasts its lease", async () => {
    await using desk = await Desk.on(db.server);
    const heard = await desk.listen();
    await desk.stock(["a"], 3);
    const session = postgresStore(desk.pool).session(desk.namespace);
    const read = session.outbox.read.bind(session.outbox);
    session.outbox.read = (lease, limit, stuck) => sleep(limit > 500 ? 4000 : 0).then(() => read(lease, limit, stuck));
    await desk.instance(() => {}, { store: { session: () => session } });
    await until(() => heard.length === 3);
    expect(numbers(heard)).toEqual([1, 2, 3]);
  });

  it.concurrent("sends two queries a second when idle, and writes nothing", async () => {
    await using desk = await Desk.on(db.server);
    const bus = await desk.instance((bus) => bus.group("g", { inbox: true }).on(Keyed, () => {}));
    await desk.commitStep(bus, "a", 1);
    await until(() => bus.health().groups[0]?.handled === 1);
    await desk.untilRounds(bus, ROUNDS_UNTIL_IDLE);
    const lease = () => desk.rows("SELECT xmin::text, xmax::text FROM lanebus.outbox_leases");
    const before = await lease();
    const connect = vi.spyOn(desk.pool, "connect");
    const started = performance.now();
    await desk.untilRounds(bus, 6);
    expect(connect.mock.calls.length).toBeLessThanOrEqual((performance.now() - started) / 500 + 4);
    expect(await lease()).toEqual(before);
  });

  it.concurrent("sends what its bus has written before it stops, and then leaves the pool alone", async () => {
    await using desk = await Desk.on(db.server);
    const heard = await desk.listen();
    const bus = await desk.instance(() => {});
    const { tx, commit } = await desk.begin();
    await bus.publish(Keyed, { key: "a", n: 1 }, { tx });
    await desk.untilRounds(bus, ROUNDS_UNTIL_IDLE);
    await commit();
    await bus.stop();
    const connect = vi.spyOn(desk.pool, "connect");
    await until(() => heard.length === 1);
    // A timer that the relay had left in this process would fire before this one.
    await sleep(700);
    expect(connect).not.toHaveBeenCalled();
    await expect(desk.commitStep(bus, "a", 2)).rejects.toMatchObject({ code: "BUS_STOPPED" });
  });

  it.concurrent.each(["broker", "database"])(
    "stops in time while its %s is silent, and loses nothing",
    async (what) => {
      const broker = memory();
      await using proxy = await TcpProxy.to({ url: await db.server.createDatabase(), port: db.server.port });
      await using desk = new Desk(proxy.url, broker);
      const heard = await desk.listen();
      await desk.stock(["a"], 3);
      const sending = latch();
      const silent: Append = (batch) => {
        sending.open();
        if (what === "broker") return new Promise(() => {});
        proxy.swallow({ newOnesToo: true });
        return Promise.resolve(batch.map(() => new LanebusError("UNAVAILABLE", "No.")));
      };
      const bus = await desk.instance(() => {}, { transport: tap(broker, silent) });
      await sending.opened;
      // Before a query's own timeout. A stall of the process delays this timer as much as those of the stop.
      expect(await endsWithin(QUERY_TIMEOUT - 1000, bus.stop())).toBe(true);
      proxy.cut();
      const successor = desk.bus();
      await until(() =>
        successor.start().then(
          () => true,
          () => false,
        ),
      );
      await until(() => heard.length === 3);
      expect(numbers(heard)).toEqual([1, 2, 3]);
    },
  );
});
