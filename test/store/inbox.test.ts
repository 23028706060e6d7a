import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import {
  type BatchContext,
  type Bus,
  type Context,
  defineEvent,
  type GroupOptions,
  type HandlerTransaction,
  memory,
  PermanentError,
} from "../../src/index.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  range,
  type Step,
  statsOf,
  until,
  untilSettled,
  Versioned,
} from "../../src/testing/conformance/rig.ts";
import { postgresStore } from "../../src/transports/postgres/index.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { TcpProxy } from "../support/proxy.ts";
import { describeWith } from "../support/requires.ts";
import { Desk, numbers, usePostgres } from "./desk.ts";
import { hasPrisma, KITS } from "./orms.ts";

type InboxContext = Context & { tx: HandlerTransaction };

const NOTES = "CREATE TABLE notes (id serial, n integer)";
const note = (ctx: Context, n: number) => ctx.tx?.query("INSERT INTO notes (n) VALUES ($1)", [n]);
const notes = async (desk: Desk) => (await desk.rows("SELECT n FROM notes ORDER BY id")).map(({ n }) => n);
const untilDead = (bus: Bus) => until(async () => (await statsOf(bus, "g")).dead === 1);

function consume(desk: Desk, handler: (step: Step, ctx: InboxContext) => unknown, options: GroupOptions = {}) {
  return desk.instance((bus) => bus.group("g", { retry: { delay: 1 }, ...options, inbox: true }).on(Keyed, handler));
}

describeWith("postgres", postgresPath, "the inbox", () => {
  const db = usePostgres();
  const open = async (max?: number) => {
    const desk = await Desk.on(db.server, memory(), max);
    await desk.rows(NOTES);
    return desk;
  };

  it.concurrent("handles an id once in each group and namespace, even when copies race", async () => {
    await using desk = await open();
    const define = (bus: Bus) => {
      for (const n of [1, 2])
        bus.group(`g${n}`, { inbox: true }).on(Loose, (_, ctx) => sleep(20).then(() => note(ctx, n)));
    };
    for (const namespace of ["one", "two"]) {
      const bus = await desk.instance(define, { namespace });
      await Promise.all(range(6).map(() => bus.publish(Loose, { key: "a", n: 0 }, { id: "it's \0 the same" })));
      await Promise.all([untilSettled(bus, "g1"), untilSettled(bus, "g2")]);
      expect(bus.health().groups).toMatchObject(range(2).map(() => ({ handled: 1, duplicates: 5, failed: 0 })));
    }
    expect((await notes(desk)).sort()).toEqual([1, 1, 2, 2]);
  });

  it.concurrent("gives a batch one transaction, with duplicates left out", async () => {
    await using desk = await open();
    const calls: number[][] = [];
    const bus = await desk.instance((bus) =>
      bus.group("g", { inbox: true }).onBatch(
        Keyed,
        async (steps, { tx }) => {
          calls.push(numbers(steps));
          await tx.query("INSERT INTO notes (n) SELECT unnest($1::integer[])", [numbers(steps)]);
        },
        { size: 4, wait: 60_000 },
      ),
    );
    const ids = [1, 2, 1, 3, 3, 2, 1, 1, 2, 4, 5, 3];
    await Promise.all(ids.map((n) => bus.publish(Keyed, { key: "a", n }, { id: `id${n}` })));
    await untilSettled(bus, "g");
    expect(calls).toEqual([range(3, 1), [4, 5]]);
    expect(await desk.rows("SELECT count(*)::integer FROM notes GROUP BY xmin::text ORDER BY 1")).toEqual([
      { count: 2 },
      { count: 3 },
    ]);
    expect(bus.health().groups).toMatchObject([{ handled: 5, duplicates: 7 }]);
  });

  it.concurrent("undoes a failed batch whole, so that racing copies of its good events are saved once", async () => {
    await using desk = await open();
    const heard = await desk.listen();
    const save = async (steps: Step[], { events }: BatchContext<Step>) => {
      for (const ctx of events) await Promise.all([note(ctx, ctx.data.n), ctx.send("audit", Keyed, ctx.data)]);
      if (numbers(steps).includes(7)) throw new PermanentError("bad");
    };
    const bus = await desk.instance((bus) => bus.group("g", { inbox: true }).onBatch(Loose, save, { size: 10 }));
    const copies = [...range(20, 1), ...range(20, 1).reverse()];
    await Promise.all(copies.map((n) => bus.publish(Loose, { key: "a", n }, { id: `id${n}` })));
    await Promise.all([untilSettled(bus, "g").then(() => desk.untilRelayed()), until(() => heard.length >= 59)]);
    const good = range(20, 1).filter((n) => n !== 7);
    expect((await notes(desk)).sort((a, b) => a - b)).toEqual(good);
    expect(heard).toHaveLength(copies.length + good.length);
    expect(bus.health().groups).toMatchObject([{ handled: 19, duplicates: 19, dead: 2 }]);
  });

  it.concurrent("commits writes and publishes together, awaited or not, and undoes both on a failure", async () => {
    await using desk = await open();
    const follows: Context[] = [];
    const slow = { publish: (_: unknown, next: () => Promise<void>) => sleep(20).then(next) };
    const define = (bus: Bus) => {
      bus.group("after").on(Loose, (_, ctx) => follows.push(ctx));
      bus.group("g", { inbox: true, retry: { delay: 1 } }).on(Keyed, async ({ key }, ctx) => {
        await note(ctx, ctx.attempt);
        await ctx.publish(Loose, { key, n: ctx.attempt });
        if (ctx.attempt === 1) throw new Error("not yet");
        void ctx.send("after", Loose, { key, n: 3 });
      });
    };
    const bus = await desk.instance(define, { middleware: slow });
    const { id } = await bus.publish(Keyed, { key: "a", n: 1 });
    await until(() => follows.length === 2);
    await desk.untilRelayed();
    expect(await notes(desk)).toEqual([2]);
    expect(follows).toMatchObject([2, 3].map((n) => ({ data: { n }, causationId: id, tx: undefined })));
  });

  it.concurrent.each([
    ["swallows a failed statement", "SELECT 1 / 0", "failed and the handler went on"],
    ["rolls back by itself", "ROLLBACK", "ended ctx.tx itself"],
    ["begins afresh", "ROLLBACK; BEGIN; INSERT INTO notes (n) VALUES (2)", "ended ctx.tx itself"],
    [
      "breaks a deferred constraint",
      "CREATE TABLE t (n int UNIQUE INITIALLY DEFERRED); INSERT INTO t VALUES (1), (1)",
      "duplicate key",
    ],
    ["loses its connection", "SELECT pg_terminate_backend(pg_backend_pid())", "PostgreSQL"],
  ])("fails the attempt of a handler that %s", async (_, statement, message) => {
    await using desk = await open();
    const handler = async (_: Step, ctx: InboxContext) => {
      await note(ctx, 1);
      await ctx.tx.query(statement).catch(() => {});
    };
    const bus = await consume(desk, handler, { retry: { attempts: 2, delay: 1 } });
    await bus.publish(Keyed, { key: "a", n: 1 });
    await untilDead(bus);
    expect(await bus.deadLetters("g").list()).toMatchObject([
      { attempts: 2, error: { message: expect.stringContaining(message) } },
    ]);
    expect([await notes(desk), await desk.count("lanebus.inbox")]).toEqual([[], 0]);
  });

  it.concurrent.each([0, 50])(
    "fails the attempt if a publish fails unawaited, %i ms before the handler ends",
    async (rest) => {
      await using desk = await open();
      const validate = () => sleep(10, { issues: [{ message: "too dear" }] });
      const Checked = defineEvent("step.checked", {
        schema: { "~standard": { version: 1, vendor: "test", validate } },
      });
      const handler = async (step: Step, ctx: InboxContext) => {
        await note(ctx, 1);
        void ctx.publish(Checked, step as never);
        if (rest) await sleep(rest);
      };
      const bus = await consume(desk, handler, { retry: { attempts: 1 } });
      await bus.publish(Keyed, { key: "a", n: 1 });
      await untilSettled(bus, "g");
      expect(await bus.deadLetters("g").list()).toMatchObject([
        { error: { message: expect.stringContaining("too dear") } },
      ]);
      expect([await notes(desk), await desk.count("lanebus.inbox")]).toEqual([[], 0]);
    },
  );

  it.concurrent("leaves no backend waiting for a lock once its handler is aborted", async () => {
    await using desk = await open();
    const waiting = () =>
      desk.count("pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'");
    const bus = await consume(desk, (_, ctx) => note(ctx, 1));
    await (await desk.begin()).tx.query("LOCK notes");
    await bus.publish(Keyed, { key: "a", n: 1 });
    await until(async () => (await waiting()) === 1);
    await bus.stop({ timeout: 0 });
    await until(async () => (await waiting()) === 0);
    expect(await desk.rows("SHOW client_connection_check_interval")).toEqual([
      { client_connection_check_interval: "0" },
    ]);
  });

  it.concurrent("saves nothing of a handler whose error middleware swallows", async () => {
    await using desk = await open();
    const middleware = { handle: (_: unknown, next: () => Promise<void>) => next().catch(() => {}) };
    const define = (bus: Bus) =>
      bus.group("g", { inbox: true }).on(Keyed, async ({ n }, ctx) => {
        await note(ctx, n);
        if (n === 1) throw new Error("half done");
      });
    const bus = await desk.instance(define, { middleware });
    await publishSteps(bus, ["a"], 2);
    await untilSettled(bus, "g");
    expect(await notes(desk)).toEqual([2]);
  });

  it.concurrent.each(["timeout", "stop"])(
    "undoes a handler at once when %s aborts it, though it goes on",
    async (cause) => {
      await using desk = await open();
      const [aborted, goOn] = [latch(), latch()];
      let late: PromiseSettledResult<unknown>[] = [];
      let wrote = false;
      const handler = async (step: Step, ctx: InboxContext) => {
        ctx.signal.addEventListener("abort", aborted.open);
        await note(ctx, 1);
        wrote = true;
        await goOn.opened;
        late = await Promise.allSettled([note(ctx, 2), ctx.publish(Loose, step)]);
      };
      const bus = await consume(desk, handler, cause === "timeout" ? { timeout: 3000, retry: { attempts: 1 } } : {});
      await bus.publish(Keyed, { key: "a", n: 1 });
      await until(() => wrote);
      if (cause === "stop") void bus.stop({ timeout: 0 });
      await aborted.opened;
      await desk.commit((tx) => tx.query("LOCK notes"));
      goOn.open();
      await until(() => late.length > 0);
      await bus.stop();
      expect(late).toMatchObject([{ status: "rejected" }, { status: "rejected" }]);
      for (const table of ["notes", "lanebus.inbox", "lanebus.outbox"]) expect(await desk.count(table)).toBe(0);
    },
  );

  it.concurrent("takes ctx.tx away when the handler ends, and ignores its release()", async () => {
    await using desk = await open();
    let kept: Context | undefined;
    const bus = await consume(desk, async (_, ctx) => {
      (ctx.tx as unknown as { release(): void }).release();
      await note(ctx, 1);
      kept = ctx;
    });
    await bus.publish(Keyed, { key: "a", n: 1 });
    await untilSettled(bus, "g");
    await expect(note(kept as Context, 2)).rejects.toThrow("transaction is over");
    await expect(kept?.publish(Loose, { key: "a", n: 2 })).rejects.toThrow("transaction is over");
    expect([await notes(desk), desk.errors]).toEqual([[1], []]);
  });

  it.concurrent("leaves part of the pool free across groups and buses, and starts no timeout while it waits", async () => {
    await using desk = await open(3);
    const gate = latch();
    let [running, most] = [0, 0];
    const handler = async (_: Step, ctx: Context) => {
      most = Math.max(most, ++running);
      await gate.opened;
      await desk.rows("SELECT");
      await note(ctx, 1);
      running--;
    };
    const first = await desk.instance((bus) =>
      ["a", "b"].map((name) => bus.group(name, { inbox: true }).on(Keyed, handler)),
    );
    const second = await desk.instance((bus) => bus.group("c", { inbox: true, timeout: 3000 }).on(Loose, handler));
    await publishSteps(first, keysNamed(10), 1);
    await until(() => running === 2);
    await first.publish(Loose, { key: "a", n: 1 });
    await until(() => second.health().groups.some((group) => group.running + group.waiting > 0));
    // Its timeout passes while it waits for a connection.
    await sleep(3200);
    gate.open();
    await until(async () => (await desk.count("notes")) === 21);
    expect([most, desk.errors]).toEqual([2, []]);
  });

  it.concurrent("says when the pool caps a concurrency that was asked for, and names a size that does not", async () => {
    await using desk = await open();
    await consume(desk, () => {}, { concurrency: 8 });
    await consume(desk, () => {});
    expect(desk.errors).toEqual([]);
    await consume(desk, () => {}, { concurrency: 65 });
    expect(desk.errors).toMatchObject([{ message: expect.stringMatching(/runs 8 handlers .* of 65,.* size to 82,/) }]);
    await using larger = await open(82);
    await consume(larger, () => {}, { concurrency: 65 });
    expect(larger.errors).toEqual([]);
  });

  it.concurrent("works with the version gate", async () => {
    await using desk = await open(2);
    const currentVersion = async () => (await desk.rows("SELECT max(n) FROM notes"))[0].max;
    const bus = await desk.instance((bus) =>
      bus.group("g", { inbox: true, retry: { delay: 1 } }).on(
        Versioned,
        async ({ n }, ctx) => {
          await note(ctx, n);
          if (ctx.attempt === 1) throw new Error("not yet");
        },
        { currentVersion, firstVersion: 1 },
      ),
    );
    for (const n of [3, 1, 1, 4, 2, 3]) await bus.publish(Versioned, { key: "a", n });
    await untilSettled(bus, "g");
    expect(await notes(desk)).toEqual([1, 2, 3, 4]);
  });

  it.concurrent.each([
    ["nothing", [], [1, 2, 3]],
    ["the same events", [1, 2], [3]],
  ])(
    "saves a failed, gated batch once after a handover, when the next owner finds %s saved",
    async (_, saved, rest) => {
      await using desk = await open();
      const currentVersion = async () => (await desk.rows("SELECT max(n) FROM notes"))[0].max;
      const join = (after: (steps: Step[]) => unknown, options = {}) => {
        const save = async (steps: Step[], { events }: BatchContext<Step>) => {
          for (const ctx of events) await note(ctx, ctx.data.n);
          await after(steps);
        };
        const batch = { size: 3, wait: 60_000, currentVersion, firstVersion: 1, ...options };
        return (bus: Bus) => bus.group("g", { inbox: true }).onBatch(Versioned, save, batch);
      };
      const publish = (bus: Bus, versions: number[]) =>
        Promise.all(versions.map((n) => bus.publish(Versioned, { key: "a", n }, { id: `id${n}` })));
      const [written, stopping] = [latch(), latch()];
      const first = await desk.instance(
        join(async () => {
          written.open();
          await stopping.opened;
          throw new Error("after saving");
        }),
      );
      await publish(first, [1, 2, 3]);
      await written.opened;
      const stopped = first.stop();
      await until(() => !first.health().ok);
      stopping.open();
      await stopped;
      expect(await notes(desk)).toEqual([]);
      // On another broker, so that this one keeps the failed batch: as if a retry had committed, and its acks were lost.
      await publish(
        await desk.instance(
          join(() => {}, { wait: 0 }),
          { transport: memory() },
        ),
        saved,
      );
      await until(async () => (await desk.count("notes")) === saved.length);
      const rerun: Step[] = [];
      const heir = await desk.instance(join((steps) => rerun.push(...steps), { wait: 0 }));
      await untilSettled(heir, "g");
      expect([numbers(rerun), await notes(desk)]).toEqual([rest, [1, 2, 3]]);
      expect(heir.health().groups).toMatchObject([{ duplicates: saved.length, dead: 0 }]);
    },
  );

  it.concurrent("gives the fallback a transaction of its own, and handles a replay", async () => {
    await using desk = await open();
    let fixed = false;
    const handler = async ({ n }: Step, ctx: Context) => {
      await note(ctx, n);
      if (!fixed) throw new Error("broken");
    };
    const fallback = async (data: unknown, ctx: Context) => {
      await note(ctx, -(data as Step).n);
      if ((data as Step).n === 2) throw new Error("broken too");
    };
    const bus = await consume(desk, handler, { retry: { attempts: 1 }, fallback });
    for (const n of [1, 1, 2]) await bus.publish(Keyed, { key: "a", n }, { id: `id${n}` });
    await untilDead(bus);
    expect(await notes(desk)).toEqual([-1]);
    fixed = true;
    await bus.deadLetters("g").replay("all");
    await until(async () => (await desk.count("notes")) === 2);
    expect(await notes(desk)).toEqual([-1, 2]);
  });

  it.concurrent("refuses what it cannot honour", async () => {
    await using desk = await open(1);
    expect(() => desk.bus().group("g", { inbox: true, ack: "manual" })).toThrow("the commit is the ack");
    expect(() => desk.bus().group("g", { inbox: true, broadcast: true })).toThrow("cannot be combined");
    await expect(consume(desk, () => {})).rejects.toThrow("max: 1");
  });

  it.concurrent("forgets ids after inboxRetention, and with their group", async () => {
    await using desk = await open();
    const start = (name: string, inboxRetention?: number) =>
      desk.instance((bus) => bus.group(name, { inbox: true }).on(Keyed, (_, ctx) => note(ctx, 1)), {
        store: postgresStore(desk.pool, { inboxRetention }),
      });
    const [, , bus] = [await start("brief", 500), await start("usual"), await start("lasting", Infinity)];
    await desk.rows(
      `INSERT INTO lanebus.inbox SELECT 'old', 'old', int4send(n), now() FROM generate_series(1, 12000) n`,
    );
    await bus.publish(Keyed, { key: "a", n: 1 });
    await until(async () => (await desk.count("notes")) === 3 && (await desk.count("lanebus.inbox")) === 2);
    await bus.deleteGroup("lasting");
    expect(await desk.rows("SELECT DISTINCT group_name FROM lanebus.inbox")).toEqual([{ group_name: "usual" }]);
  });

  it.concurrent("keeps a slow handler's transaction, and ends that of an instance that has fallen silent", async () => {
    await using desk = await open();
    await using proxy = await TcpProxy.to({ url: desk.url, port: db.server.port });
    await using cutOff = new Desk(proxy.url);
    const held = latch();
    const silent = await cutOff.instance(
      (bus) =>
        bus.group("g", { inbox: true }).on(Keyed, async (_, ctx) => {
          await note(ctx, -1);
          proxy.swallow({ newOnesToo: true });
          held.open();
          await new Promise(() => {});
        }),
      { namespace: desk.namespace },
    );
    await silent.publish(Keyed, { key: "a", n: 1 }, { id: "contested" });
    await held.opened;
    const bus = await consume(desk, ({ n }, ctx) => sleep(n === 2 ? 11_000 : 0).then(() => note(ctx, n)));
    await bus.publish(Keyed, { key: "a", n: 1 }, { id: "contested" });
    await bus.publish(Keyed, { key: "b", n: 2 });
    await untilSettled(bus, "g");
    proxy.cut();
    expect([(await notes(desk)).sort(), desk.errors]).toEqual([[1, 2], []]);
  });

  it.concurrent("keeps a slow handler's transaction in each ORM, whatever limit that has of its own", async () => {
    await using desk = await open();
    const names = Object.keys(KITS).filter((name) => name !== "Prisma" || hasPrisma);
    const orms = await Promise.all(names.map((name) => KITS[name](desk.url)));
    const bus = await desk.instance((bus) =>
      orms.map((orm, n) =>
        bus
          .group(`g${n}`, { inbox: orm.adapt(orm.root) })
          .on(Keyed, (_, { tx }) => sleep(10_500).then(() => orm.save(tx, n))),
      ),
    );
    await bus.publish(Keyed, { key: "a", n: 1 });
    await Promise.all(orms.map((orm, n) => untilSettled(bus, `g${n}`).then(orm.close)));
    expect([(await notes(desk)).sort(), desk.errors]).toEqual([range(orms.length), []]);
  });

  it.concurrent("retries after a lost connection, whatever retry.when says", async () => {
    await using desk = await open();
    const handler = async (_: Step, ctx: InboxContext) => {
      await note(ctx, ctx.attempt);
      const { rows } = await ctx.tx.query("SELECT pg_backend_pid() AS pid");
      if (ctx.attempt === 1) await desk.rows(`SELECT pg_terminate_backend(${rows[0].pid}, 10000)`);
    };
    const bus = await consume(desk, handler, { retry: { delay: 1, when: () => false } });
    await bus.publish(Keyed, { key: "a", n: 1 });
    await untilSettled(bus, "g");
    expect(await notes(desk)).toEqual([2]);
  });
});
