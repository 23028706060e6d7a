import { randomUUID } from "node:crypto";
import {
  chmodSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  realpathSync,
  rmSync,
  symlinkSync,
  utimesSync,
  writeFileSync,
} from "node:fs";
import { join, resolve } from "node:path";
import { setTimeout } from "node:timers/promises";
import { afterEach, describe, expect, it, vi } from "vitest";
import { PermanentError, type StoreSession } from "../../src/index.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  latch,
  Rig,
  range,
  until,
  untilBalanced,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { type Client, connect, hasWalResetFix } from "../../src/transports/sqlite/client/connect.ts";
import { Database } from "../../src/transports/sqlite/client/database.ts";
import { LockFile } from "../../src/transports/sqlite/client/presence.ts";
import { sqlite, sqliteStore } from "../../src/transports/sqlite/index.ts";
import { resolveOptions } from "../../src/transports/sqlite/options.ts";
import { fromUrl } from "../../src/url.ts";
import { describeWith } from "../support/requires.ts";
import { hasSqlite, SqliteFolder, sqliteClient, sqlOn } from "../support/sqlite-folder.ts";

const refusal = (code: string, text: string) => ({ code, message: expect.stringContaining(text) });
const step = (n: number, key = "k") => ({ key, n });

async function start(path: string) {
  await using rig = new Rig(sqlite(path));
  await rig.instance(() => {});
}

afterEach(() => vi.restoreAllMocks());

describe("sqlite()", () => {
  it.each([
    ["bus.db", "bus.db", "bus.db-store"],
    ["a?b%.db", "a?b%.db", "a?b%.db-store"],
    ["sqlite:bus.db", "bus.db", "bus.db-store"],
    ["SQLITE://data/my%20bus.db", "data/my bus.db", "data/my bus.db-store"],
    ["sqlite:///var/bus.db?store=app.db", "/var/bus.db", "app.db"],
  ])("reads %s", (given, path, store) => {
    expect(resolveOptions(given)).toEqual({ path: resolve(path), store: resolve(store) });
  });

  it.each([
    [undefined, {}, "path of a file"],
    [":memory:", {}, "use memory()"],
    ["sqlite:", {}, "path of a file"],
    ["bus.db ", {}, "no space"],
    ["sqlite::memory:", {}, "use memory()"],
    ["file::memory:", {}, "no URL"],
    ["file:bus.db", {}, "no URL"],
    ["bus.db", { store: "sqlite:app.db" }, "no URL"],
    ["sqlite:100%.db", {}, "%25"],
    ["sqlite:bus.db?mode=ro", {}, 'no option "mode"'],
    ["sqlite:bus.db?store=a", { store: "b" }, "not both"],
    ["bus.db", { store: "./bus.db" }, "another file"],
    ["bus.db", { inboxRetention: 0 }, "inboxRetention"],
  ])("refuses %j with %j", (path, options, text) => {
    expect(() => sqlite(path as string, options)).toThrow(expect.objectContaining(refusal("INVALID_OPTION", text)));
  });

  it("refuses another broker's URL without quoting its password", () => {
    expect(() => sqlite("postgres://app:hunter2@db/app")).toThrow(/^(?!.*hunter2).*no URL/s);
  });

  it("gives a link the store of the file that it leads to, even before that exists", async () => {
    await using files = new SqliteFolder();
    const at = (name: string) => join(realpathSync(files.folder), name);
    mkdirSync(at("releases/1"), { recursive: true });
    symlinkSync("releases/1", at("current"));
    symlinkSync("../../shared.db", at("releases/1/bus.db"));
    symlinkSync("bus.db", at("shared.db"));
    expect(resolveOptions(at("current/bus.db"))).toEqual({ path: at("bus.db"), store: at("bus.db-store") });
    expect(() => sqlite(at("bus.db"), { store: at("shared.db") })).toThrow("another file");
  });

  it("is chosen by a URL with no slashes", () => {
    expect(fromUrl("sqlite:bus.db", [sqlite]).name).toBe("SQLite");
  });

  it("knows which versions of SQLite have the fix for a reset of the WAL", () => {
    const versions = [
      "3.44.5",
      "3.44.6",
      "3.45.1",
      "3.49.9",
      "3.50.6",
      "3.50.7",
      "3.51.2",
      "3.51.3",
      "3.53.0",
      "4.0.0",
    ];
    expect(versions.filter(hasWalResetFix)).toEqual(["3.44.6", "3.50.7", "3.51.3", "3.53.0", "4.0.0"]);
  });
});

describeWith("better-sqlite3", hasSqlite, "a bus's file", () => {
  it("is not opened by a SQLite without that fix", async () => {
    await using files = new SqliteFolder();
    function Old(path: string) {
      return new (sqliteClient())(path).function("sqlite_version", () => "3.45.1");
    }
    expect(() => connect(Old as unknown as Client, files.path)).toThrow(/SQLite 3.45.1 can lose commits/);
    expect(readdirSync(files.folder)).toEqual([]);
  });

  it.each<[string, (path: string) => unknown]>([
    ["text", (path) => writeFileSync(path, "Dear diary, ".repeat(100))],
    ["one byte", (path) => writeFileSync(path, "x")],
    ["another program's database", (path) => sqlOn(path, "CREATE TABLE events (name)")],
    ["another program's empty database", (path) => sqlOn(path, "PRAGMA application_id = 7")],
  ])("is refused and left as it was if it is %s", async (_, make) => {
    await using files = new SqliteFolder();
    make(files.path);
    const before = readFileSync(files.path);
    await expect(start(files.path)).rejects.toMatchObject(refusal("BROKER_REFUSED", "left as it was"));
    expect([readFileSync(files.path), readdirSync(files.folder)]).toEqual([before, ["bus.db"]]);
  });

  it("stays where a relative URL meant, if the process changes its folder before the start", async () => {
    await using files = new SqliteFolder();
    await using later = new SqliteFolder();
    const cwd = vi.spyOn(process, "cwd").mockReturnValue(files.folder);
    const transport = fromUrl("sqlite:bus.db");
    cwd.mockReturnValue(later.folder);
    await using rig = new Rig(transport);
    await rig.instance(() => {});
    expect(readdirSync(later.folder)).toEqual([]);
  });

  it("is refused if it is a folder, is in none, or is of a newer format", async () => {
    await using files = new SqliteFolder();
    await expect(start(files.folder)).rejects.toMatchObject(refusal("BROKER_REFUSED", "not a database"));
    await expect(start(join(files.folder, "no/bus.db"))).rejects.toMatchObject(refusal("INVALID_OPTION", "Create it"));
    await start(files.path);
    const asStore = sqliteStore(files.path).transaction(() => {});
    await expect(asStore).rejects.toMatchObject(refusal("BROKER_REFUSED", "a file of its own"));
    sqlOn(files.storePath, "UPDATE lanebus_format SET format = 2");
    await expect(start(files.path)).rejects.toMatchObject({ code: "NEWER_FORMAT" });
    sqlOn(files.storePath, "UPDATE lanebus_format SET format = 1");
    sqlOn(files.path, "PRAGMA user_version = 2");
    await expect(start(files.path)).rejects.toMatchObject({ code: "NEWER_FORMAT" });
  });

  it.each(["new", "there"])("is refused in a read-only folder, if it is %s", async (state) => {
    await using files = new SqliteFolder();
    // This loads the client too, which another user may not be able to read.
    await start(state === "new" ? join(files.folder, "other.db") : files.path);
    const isRoot = process.geteuid?.() === 0;
    chmodSync(files.folder, 0o555);
    if (isRoot) process.seteuid?.(65_534);
    try {
      await expect(start(files.path)).rejects.toMatchObject(refusal("ACCESS_DENIED", "the file and its folder"));
    } finally {
      if (isRoot) process.seteuid?.(0);
      chmodSync(files.folder, 0o700);
    }
  });

  it("refuses publishes when it is full, keeps what it has confirmed, and goes on once there is room", async () => {
    await using files = new SqliteFolder();
    await using rig = new Rig(sqlite(files.path));
    const opened = vi.spyOn(Database.prototype, "useWal");
    const heard: number[] = [];
    const bus = rig.bus();
    bus.group("g").on(Keyed, ({ n }) => heard.push(n));
    await bus.setup();
    const { handle } = opened.mock.contexts.find((each) => Object(each).path.endsWith("bus.db")) as Database;
    // SQLite fails as it does on a full disk.
    handle.pragma(`max_page_count = ${Number(handle.pragma("page_count", { simple: true })) + 20}`);
    const publish = (n: number) => bus.publish(Keyed, step(n), { metadata: { padding: "x".repeat(10_000) } });
    let confirmed = 0;
    const fill = async () => {
      for (;;) await publish(confirmed + 1).then(() => confirmed++);
    };
    await expect(fill()).rejects.toMatchObject(refusal("BROKER_FULL", "Make room"));
    expect(confirmed).toBeGreaterThan(2);
    handle.pragma("max_page_count = 1000000");
    await publish(confirmed + 1);
    await bus.start();
    await untilSettled(bus, "g");
    expect(heard).toEqual(range(confirmed + 1, 1));
  });

  it("deletes large events a few at a time", async () => {
    await using files = new SqliteFolder();
    await using rig = new Rig(sqlite(files.path));
    const bus = rig.bus();
    bus.group("g").on(Keyed, () => {});
    await bus.setup();
    for (const n of range(40)) await bus.publish(Keyed, { ...step(n), padding: "x".repeat(450_000) } as never);
    await bus.stop();
    const writes = vi.spyOn(Database.prototype, "write");
    await rig.bus().deleteNamespace();
    expect(writes.mock.settledResults.filter(({ value }) => value === 10).length).toBeGreaterThanOrEqual(4);
  });

  it("has a running group go on by itself after it was too full to record a dead letter", async () => {
    await using files = new SqliteFolder();
    await using rig = new Rig(sqlite(files.path));
    const opened = vi.spyOn(Database.prototype, "useWal");
    const [isFull, heard] = [latch(), [] as number[]];
    const bus = await rig.consumer(Keyed, { parkKeys: false }, async ({ n }) => {
      await isFull.opened;
      if (n === 1) throw new PermanentError("No");
      heard.push(n);
    });
    for (const n of [1, 2]) await bus.publish(Keyed, { ...step(n), padding: "x".repeat(200_000) } as never);
    const { handle } = opened.mock.contexts.find((each) => Object(each).path.endsWith("bus.db")) as Database;
    handle.pragma("max_page_count = 1");
    isFull.open();
    await until(() => rig.errors.some((error) => Object(error).code === "BROKER_FULL"));
    handle.pragma("max_page_count = 1000000");
    await untilSettled(bus, "g");
    expect([heard, (await bus.deadLetters("g").list()).length]).toEqual([[2], 1]);
  });

  it.each(["", "-wal", "-shm"])("confirms nothing once bus.db%s has been deleted", async (end) => {
    await using files = new SqliteFolder();
    await using rig = new Rig(sqlite(files.path));
    const bus = await rig.instance(() => {});
    rmSync(files.path + end);
    await expect(bus.publish(Keyed, step(1))).rejects.toMatchObject(refusal("RESOURCE_LOST", "deleted or replaced"));
  });

  it("is waited for while its lock changes hands among others, and not while one keeps it", async () => {
    await using files = new SqliteFolder();
    const [database, other] = [new Database(sqliteClient(), files.path), new (sqliteClient())(files.path)];
    await database.useWal();
    other.exec("CREATE TABLE turns (n); BEGIN IMMEDIATE");
    let now = performance.now();
    const clock = vi.spyOn(performance, "now").mockImplementation(() => now);
    let fault: unknown;
    database
      .write(() => {})
      .catch((error) => {
        fault = error;
      });
    for (const _ of range(4)) {
      other.exec("INSERT INTO turns VALUES (1); COMMIT; BEGIN IMMEDIATE");
      now += 3000;
      clock.mockClear();
      // Each try for the lock reads the clock a few times.
      while (!fault && clock.mock.calls.length < 20) await setTimeout(2);
    }
    expect(fault).toBeUndefined();
    now += 6000;
    while (!fault) await setTimeout(2);
    expect(fault).toMatchObject(refusal("UNAVAILABLE", "kept it locked"));
    for (const each of [database, other]) each.close();
  });

  it("takes no running process for dead when the folder of locks is deleted", async () => {
    await using files = new SqliteFolder();
    const lock = () => new LockFile(sqliteClient(), files.path);
    const [first, second] = [lock(), lock()];
    rmSync(first.folder, { recursive: true });
    const later = lock();
    expect([second.isGone(first.id), later.isGone(first.id)]).toEqual([false, false]);
    for (const each of [first, second, later]) each.close();
  });

  it("keeps the proof of a death for other connections, until such files pile up", async () => {
    await using files = new SqliteFolder();
    const lock = () => new LockFile(sqliteClient(), files.path);
    const running = lock();
    const die = () => {
      const id = randomUUID();
      writeFileSync(join(running.folder, id), "");
      utimesSync(join(running.folder, id), 1, 1);
      return id;
    };
    utimesSync(join(running.folder, running.id), 1, 1);
    const dead = die();
    lock().close();
    expect(running.isGone(dead)).toBe(true);
    range(100).forEach(die);
    const sweeper = lock();
    expect([readdirSync(running.folder).sort(), sweeper.isGone(dead)]).toEqual([[running.id, sweeper.id].sort(), true]);
    for (const each of [running, sweeper]) each.close();
  });

  it("is synced by every commit that adds an event, among those that are not", async () => {
    await using files = new SqliteFolder();
    await using rig = new Rig(sqlite(files.path));
    const bus = await rig.consumer(Keyed, { ordered: false }, () => {});
    const levels = { adding: new Set(), other: new Set() };
    const { commit } = Database.prototype;
    let last = 0;
    vi.spyOn(Database.prototype, "commit").mockImplementation(function (this: Database) {
      const count = this.handle.prepare("SELECT count(*) FROM events").pluck().get() as number;
      levels[count > last ? "adding" : "other"].add(this.handle.pragma("synchronous", { simple: true }));
      last = count;
      commit.call(this);
    });
    for (const n of range(50)) {
      await bus.publish(Keyed, step(n));
      for (const _ of range(n % 5)) await new Promise(setImmediate);
    }
    const [NORMAL, FULL] = [1, 2];
    expect([[...levels.adding], levels.other.has(NORMAL)]).toEqual([[FULL], true]);
  });
});

describeWith("better-sqlite3", hasSqlite, "a transaction of the SQLite store", () => {
  async function scene() {
    const files = new SqliteFolder();
    mkdirSync(join(files.folder, "app"));
    const path = join(files.folder, "app/app.db");
    sqlOn(path, "CREATE TABLE notes (n INTEGER UNIQUE ON CONFLICT ROLLBACK)");
    const transport = sqlite(files.path, { store: path });
    const rig = new Rig(transport);
    const heard: number[] = [];
    const bus = await rig.instance((bus) => bus.group("audit").on("step.loose", (data) => heard.push(Object(data).n)));
    return {
      rig,
      bus,
      heard,
      path,
      files,
      transaction: transport.store.transaction,
      notes: () => sqlOn(path, "SELECT n FROM notes ORDER BY n").map(({ n }) => n),
      [Symbol.asyncDispose]: () => rig[Symbol.asyncDispose]().then(() => files[Symbol.asyncDispose]()),
    };
  }

  it("takes no other's write with it, and holds up no publish or read", async () => {
    await using s = await scene();
    let other: Promise<unknown> | undefined;
    const undone = s.transaction(async (tx) => {
      await tx.query("INSERT INTO notes VALUES (?)", [1]);
      await s.bus.publish(Loose, step(1), { tx });
      other = s.transaction(async (tx) => {
        await s.bus.publish(Loose, step(2), { tx });
        return (await tx.query("INSERT INTO notes VALUES ($1) RETURNING n, '$2?' AS text", [2])).rows;
      });
      await s.bus.publish(Loose, step(3));
      await until(() => s.heard.length === 1);
      expect((await s.bus.stats()).outbox?.depth).toBe(0);
      throw new Error("undo");
    });
    await expect(undone).rejects.toThrow("undo");
    expect(await other).toEqual([{ n: 2, text: "$2?" }]);
    await until(() => s.heard.length === 2);
    expect([s.notes(), s.heard]).toEqual([[2], [3, 2]]);
  });

  it("cannot be ended by a statement, and runs none after SQLite has rolled it back", async () => {
    await using s = await scene();
    const swallowing = s.transaction(async (tx) => {
      await tx.query("INSERT INTO notes VALUES (1)");
      for (const text of ["COMMIT", "/* to */ rollback -- to", ";END TRANSACTION", "begin"])
        await expect(tx.query(text)).rejects.toMatchObject({ code: "INVALID_OPTION" });
      await expect(tx.query("INSERT INTO notes VALUES (1)")).rejects.toThrow("UNIQUE");
      await expect(tx.query("INSERT INTO notes VALUES (2)")).rejects.toThrow("UNIQUE");
    });
    await expect(swallowing).rejects.toThrow("UNIQUE");
    expect(s.notes()).toEqual([]);
  });

  it("undoes the publishes since a savepoint with it", async () => {
    await using s = await scene();
    await s.transaction(async (tx) => {
      await s.bus.publish(Loose, step(1), { tx });
      await tx.query("SAVEPOINT one");
      await s.bus.publish(Loose, step(2), { tx });
      await tx.query("ROLLBACK TO one");
      await s.bus.publish(Loose, step(3), { tx });
    });
    await until(() => s.heard.includes(3));
    expect(s.heard).toEqual([1, 3]);
  });

  it("commits a handler's writes once, though instances with connections of their own race and fail", async () => {
    await using s = await scene();
    await s.transaction((tx) => tx.query("INSERT INTO notes VALUES (0)"));
    const instance = () =>
      s.rig.instance(
        (bus) =>
          bus.group("g", { inbox: true, retry: { delay: 1 }, breaker: false }).on(Keyed, async ({ n }, ctx) => {
            const { rows } = await ctx.tx.query("SELECT n FROM notes");
            await new Promise(setImmediate);
            await ctx.tx.query("UPDATE notes SET n = ?", [rows[0].n + 1]);
            if (n % 3 === 0 && ctx.attempt === 1) throw new Error("Once");
          }),
        { store: sqliteStore(s.path) },
      );
    await untilBalanced(await Promise.all([instance(), instance()]));
    const copies = range(30).flatMap((n) => keysNamed(4).map((key) => [step(n, key + n), { id: `id${n}` }] as const));
    await Promise.all(copies.map(([data, options]) => s.bus.publish(Keyed, data, options)));
    await untilSettled(s.bus, "g");
    expect([s.notes(), await s.bus.deadLetters("g").list()]).toEqual([[30], []]);
  });

  it("gives the lease of a relay that is gone to the next at once", async () => {
    await using s = await scene();
    const [first, second] = range(2).map(() => sqlite(s.files.path).store.session("relays", false)) as [
      StoreSession,
      StoreSession,
    ];
    const row = { type: "t", key: undefined, to: undefined, delay: undefined, body: "", token: "t" };
    const schedule = { name: "n", cron: "* * * * *", timezone: "UTC", next: 0, version: "v" };
    await first.schedules.write(schedule, undefined, [{ targets: ["t"], row }]);
    const claim = (session: StoreSession, holder: string) =>
      session.outbox.claim({ holder, targets: ["t"], duration: 3_600_000 });
    expect([await claim(first, "first"), await claim(second, "second")]).toEqual([["first"], []]);
    const [lockFile] = sqlOn(s.files.storePath, "SELECT presence FROM lanebus_relays");
    await first.close();
    // As a killed process leaves it.
    writeFileSync(join(`${s.files.path}-live`, lockFile.presence), "");
    await until(async () => (await claim(second, "second")).length === 2);
    await second.close();
  });
});
