import { type Bus, type BusOptions, createBus, type Group, type GroupOptions, memory } from "../index.ts";
import { Mutex, onAbort } from "../support/async.ts";
import { anObject, checkValue, durationFrom, invalidOption } from "../support/options.ts";
import { IdleTracker } from "./idle-tracker.ts";
import { type MemoryStoreOptions, StoreInMemory, type TestTransactions } from "./memory-store/store.ts";
import { noteTransaction, type Records, recorder } from "./record.ts";
import { VirtualClock } from "./virtual-clock.ts";

export interface TestBusOptions
  extends Omit<BusOptions, "transport" | "clock" | "store">,
    Omit<MemoryStoreOptions, "clock"> {
  /** Where the clock starts, in epoch milliseconds. Default: the present. */
  now?: number;
  /** The real time that `advance` waits for a running handler, before it takes it for hung. Default 2,000. */
  patience?: number;
}

export interface TestClock {
  /** Epoch milliseconds. */
  now(): number;
  /** Moves the time on, and runs each delay, retry and time limit on the way at its own moment. Ends settled. */
  advance(ms: number): Promise<void>;
  /** For a handler that should take time on this clock. It ends early if `signal` aborts. */
  sleep(ms: number, signal?: AbortSignal): Promise<void>;
}

export interface TestBus extends Bus, Records, TestTransactions {
  readonly clock: TestClock;
  /** Resolves when all that can happen without the clock moving has happened, what handlers publish included. */
  settled(): Promise<void>;
}

const DEFAULT_PATIENCE = 2000;
const SILENT = { warn(): void {}, error(): void {} };

/** A bus with a broker and a store in memory, whose time stands still until the test advances it. It logs nothing. */
export function createTestBus(options: TestBusOptions = {}): TestBus {
  checkValue("The options of createTestBus()", options, anObject);
  const { now = Date.now(), patience = DEFAULT_PATIENCE, middleware = [], query, inboxRetention, ...rest } = options;
  checkValue(`"now" of createTestBus()`, now, durationFrom(0));
  checkValue(`"patience" of createTestBus()`, patience, durationFrom(0));
  for (const name of ["transport", "clock", "store"]) {
    if (name in rest) throw invalidOption(`createTestBus() has no option "${name}". For that, use createBus().`);
  }
  const clock = new VirtualClock(now);
  const store = new StoreInMemory("createTestBus()", { clock, query, inboxRetention }, noteTransaction);
  const idle = new IdleTracker(() => store.blocked);
  const recording = recorder();
  const layers = [idle.middleware, middleware, recording.middleware].flat();
  const bus = createBus({ logger: SILENT, ...rest, transport: memory({ clock }), store, clock, middleware: layers });
  const advances = new Mutex();
  let stopping = false;
  const stop = bus.stop.bind(bus);
  const group = bus.group.bind(bus);
  const schedule = bus.schedule.bind(bus);

  const run = (ms: number, wait: number): Promise<void> =>
    advances.run(async () => {
      const limit = clock.elapsed() + ms;
      do await idle.wait(bus, wait);
      while (clock.step(limit));
    });

  const sleep: TestClock["sleep"] = async (ms, signal) => {
    checkValue("The time to sleep", ms, durationFrom(0));
    if (stopping) return;
    await idle.sleep((wake) => {
      clock.after(ms, wake);
      if (signal) onAbort(signal, wake);
    });
  };

  return Object.assign(bus, recording.records, {
    group(name: string, groupOptions?: GroupOptions): Group {
      const made = group(name, groupOptions);
      if (groupOptions?.ack === "manual") idle.manualGroups.add(name);
      return made;
    },
    schedule(...[name, when, event, data]: Parameters<Bus["schedule"]>): void {
      // What is no function is left for the bus to refuse.
      schedule(name, when, event, typeof data === "function" ? (due) => idle.during(() => data(due)) : data);
    },
    transaction: store.transaction,
    queries: store.queries,
    settled: () => run(0, Infinity),
    clock: {
      now: () => clock.now(),
      sleep,
      async advance(ms: number): Promise<void> {
        checkValue("The time to advance by", ms, durationFrom(0));
        await run(ms, patience);
      },
    },
    // Nothing will move the clock again, so a handler that waits on it would hold the stop up.
    stop(how: { timeout?: number } = { timeout: patience }): Promise<void> {
      const stopped = stop(how);
      stopping = true;
      idle.wakeAll();
      return stopped;
    },
  });
}
