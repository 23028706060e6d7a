import fc from "fast-check";
import { afterEach, beforeAll, expect, it, vi } from "vitest";
import { type Bus, type Context, createBus, type DeadLetter, defineEvent, PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { Line } from "../engine/faulty-broker.ts";
import { range, tick } from "../engine/rig.ts";

// To search further: PROPERTY_SEED=7 PROPERTY_RUNS=2000 npx vitest run test/fuzz/guarantees
const seed = Number(process.env.PROPERTY_SEED ?? 20_260_101);
const numRuns = Number(process.env.PROPERTY_RUNS ?? 60);

/** More than this in a row, and an event is rightly taken for their cause. */
const MAX_CRASHES = 4;

const anEvent = fc.record({
  key: fc.option(fc.constantFrom("a", "b", "c", "d", "é", "7"), { freq: 6, nil: undefined }),
  type: fc.constantFrom(0, 1),
  duration: fc.constantFrom(0, 0, 1, 30, 400),
  failures: fc.constantFrom(0, 0, 0, 1, 3),
  doomed: fc.nat(15).map((n) => n === 15),
  delay: fc.option(fc.integer({ min: 1, max: 2000 }), { freq: 2, nil: 0 }).map((ms) => (ms % 4 === 1 ? ms : 0)),
});
type Plan = typeof anEvent extends fc.Arbitrary<infer T> ? T : never;
type Data = Plan & { serial: number; n: number; due: number };

function scripts(...changes: string[]) {
  const command = fc.oneof(
    fc.record({ do: fc.constant("publish"), events: fc.array(anEvent, { minLength: 1, maxLength: 25, size: "max" }) }),
    fc.record({ do: fc.constantFrom(...changes), pick: fc.nat(11) }),
  );
  return fc.record({
    luck: fc.integer({ min: 1, max: 2 ** 31 - 2 }),
    concurrency: fc.constantFrom(1, 3, 32),
    batch: fc.option(fc.record({ size: fc.constantFrom(2, 5, 50), wait: fc.constantFrom(0, 40) }), {
      freq: 2,
      nil: undefined,
    }),
    rateLimit: fc.constantFrom(undefined, undefined, undefined, { max: 5, per: 100 }),
    steps: fc.array(fc.tuple(command, fc.constantFrom(0, 1, 20, 150, 900, 7000)), { maxLength: 20, size: "max" }),
  });
}
type Script = ReturnType<typeof scripts> extends fc.Arbitrary<infer T> ? T : never;

const events = [defineEvent<Data>("thing.made"), defineEvent<Data>("thing.changed")];
const logger = { warn() {}, error() {} };

interface Instance {
  bus: Bus;
  line: Line;
  group: ReturnType<Bus["group"]>;
  dead: boolean;
}

/** Plays a script, and records what the handlers did. */
class World {
  readonly published: Data[] = [];
  /** Each run that came to its end, in that order. */
  readonly ran: Data[] = [];
  readonly overlaps: Data[] = [];
  readonly early: Data[] = [];
  readonly #log = new MemoryLog();
  readonly #live: Instance[] = [];
  readonly #pending: Promise<unknown>[] = [];
  readonly #running = new Map<string, { instance: Instance; signal: AbortSignal }>();
  readonly #failures = new Map<number, number>();
  readonly #script: Script;
  readonly #publisher = createBus({ transport: this.#line(), partitions: 4, logger });
  #crashes = 0;
  #flaky = false;

  constructor(script: Script) {
    this.#script = script;
  }

  async play() {
    await this.#join();
    this.#flaky = true;
    for (const [command, pause] of this.#script.steps) {
      if ("events" in command) for (const plan of command.events) this.#publish(plan);
      else await this.#change(command.do, this.#live[command.pick % this.#live.length], command.pick);
      await tick(pause);
    }
    this.#flaky = false;
    await this.#join();
    // A delayed event is no backlog yet, and a crash may hold it up for a lease.
    await tick(12_000);
    const dead = this.#publisher.deadLetters("g");
    const letters: DeadLetter[] = [];
    for (let waited = 0; ; waited++) {
      const { backlog, parked } = (await this.#publisher.stats()).groups[0];
      const found = await dead.list({ limit: 10_000 });
      if (backlog + parked.keys + found.length === 0) break;
      if (waited > 600) throw new Error("The group never worked off its backlog.");
      letters.push(...found);
      await Promise.all([dead.drop(found.map(({ id }) => id)), tick(1000)]);
    }
    this.#pending.push(this.#publisher.stop(), ...this.#live.map(({ bus }) => bus.stop()));
    await tick(30_000);
    await Promise.all(this.#pending);
    return letters.map(({ event }) => (event.data as Data).serial);
  }

  #line() {
    return new Line(this.#log, {
      latency: () => Math.floor(Math.random() * 8),
      refuses: () => this.#flaky && Math.random() < 0.1,
      losesLedgerAnswer: () => this.#flaky && Math.random() < 0.03,
    });
  }

  #publish(plan: Plan) {
    const { key, delay } = plan;
    const n = delay ? 0 : this.published.filter((other) => other.key === key && !other.delay).length + 1;
    const data = { ...plan, serial: this.published.length, n, due: Date.now() + delay };
    this.published.push(data);
    this.#pending.push(this.#publisher.publish(events[plan.type], data, { key, delay }));
  }

  async #join() {
    const line = this.#line();
    const bus = createBus({ transport: line, partitions: 4, logger });
    const { concurrency, batch, rateLimit } = this.#script;
    const group = bus.group("g", { concurrency, rateLimit, retry: { attempts: Infinity, delay: 20 } });
    const instance = { bus, line, group, dead: false };
    const one = (data: unknown, { signal }: Context) => this.#handle(instance, [data as Data], signal);
    if (batch) group.onBatch("thing.*", (items, { signal }) => this.#handle(instance, items as Data[], signal), batch);
    // With an odd concurrency, a key's events go to both kinds of handler.
    if (!batch || concurrency === 3) group.on(batch ? "thing.made" : "thing.*", one);
    this.#live.push(instance);
    // A lost answer may fail the start, which a service would then try again.
    const start = (): Promise<unknown> =>
      bus.start().catch(({ code }) => code === "BUS_STOPPED" || sleep(500).then(start));
    this.#pending.push(start());
    await tick();
  }

  async #change(change: string, instance: Instance | undefined, pick: number) {
    if (change === "join" || !instance) return this.#join();
    const { bus, line, group } = instance;
    if (change === "pause") {
      this.#pending.push(
        group.pause().then(() => group.resume().catch(({ code }) => expect(code).toBe("BUS_STOPPED"))),
      );
      return;
    }
    if (change !== "stop" && this.#crashes++ >= MAX_CRASHES) return;
    if (change !== "stop") line.cut();
    if (change === "cut") return void setTimeout(() => instance.dead || line.mend(), pick * 1000);
    instance.dead = change === "crash";
    this.#live.splice(this.#live.indexOf(instance), 1);
    this.#pending.push(bus.stop());
  }

  /** A batch saves all of its events or none. */
  async #handle(instance: Instance, items: Data[], signal: AbortSignal) {
    if (instance.dead) return;
    const run = { instance, signal };
    const keys = new Set(items.flatMap(({ key }) => key ?? []));
    for (const key of keys) {
      const other = this.#running.get(key);
      if (other && !other.instance.dead && !other.signal.aborted) this.overlaps.push(...items);
      this.#running.set(key, run);
    }
    this.early.push(...items.filter(({ due }) => Date.now() < due));
    const duration = Math.max(...items.map((data) => data.duration));
    if (duration > 0) await sleep(duration, signal);
    for (const key of keys) if (this.#running.get(key) === run) this.#running.delete(key);
    if (instance.dead || signal.aborted) return;
    for (const data of items) {
      const failures = this.#failures.get(data.serial) ?? 0;
      this.#failures.set(data.serial, failures + 1);
      if (failures < data.failures) throw new Error("not yet");
    }
    const doomed = items.some((data) => data.doomed);
    if (!doomed || items.length === 1) this.ran.push(...items);
    if (doomed) throw new PermanentError("never");
  }
}

const serials = (list: Data[]) => list.map(({ serial }) => serial).sort((a, b) => a - b);
const stepsOf = (list: Data[], key: string) => list.filter((data) => data.key === key && !data.delay).map(({ n }) => n);

async function check(script: Script, repeats: "none" | "allowed") {
  let luck = script.luck;
  const random = Math.random;
  Math.random = () => {
    luck = (luck * 48_271) % (2 ** 31 - 1);
    return luck / 2 ** 31;
  };
  vi.useFakeTimers();
  const world = new World(script);
  const letters = await world.play().finally(() => {
    Math.random = random;
    vi.useRealTimers();
  });
  const { published, ran } = world;

  expect(world.overlaps).toEqual([]);
  expect(world.early).toEqual([]);
  expect(repeats === "none" ? serials(ran) : [...new Set(serials(ran))]).toEqual(serials(published));
  expect(new Set(letters)).toEqual(new Set(serials(published.filter(({ doomed }) => doomed))));
  for (const key of new Set(published.flatMap(({ key }) => key ?? []))) {
    const [steps, count] = [stepsOf(ran, key), stepsOf(published, key).length];
    if (repeats === "none") expect(steps).toEqual(range(count, 1));
    expect(
      steps.filter((n, at) => n > (steps[at - 1] ?? 0) + 1),
      `key ${key} skipped in ${steps}`,
    ).toEqual([]);
    expect(steps.at(-1) ?? 0).toBe(count);
  }
}

// Flow control is loaded on first use, in real time, which a script's fake time would outrun.
beforeAll(async () => {
  await using bus = createBus({ transport: new Line() });
  bus.group("g").onBatch("*", () => {});
  await bus.setup();
});
afterEach(() => vi.useRealTimers());

it("runs every event once, and each key in order, through joins, pauses and graceful stops", async () => {
  const property = fc.asyncProperty(scripts("join", "stop", "pause"), (script) => check(script, "none"));
  await fc.assert(property, { seed, numRuns, endOnFailure: !process.env.PROPERTY_SHRINK });
});

it("loses nothing, and never skips or overlaps within a key, through crashes and cut lines", async () => {
  const property = fc.asyncProperty(scripts("join", "stop", "pause", "crash", "cut"), (script) =>
    check(script, "allowed"),
  );
  await fc.assert(property, { seed, numRuns, endOnFailure: !process.env.PROPERTY_SHRINK });
});
