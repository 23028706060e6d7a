import { randomUUID } from "node:crypto";
import { inspect, isDeepStrictEqual } from "node:util";
import {
  type Bus,
  type BusOptions,
  type Context,
  createBus,
  defineEvent,
  type EventDefinition,
  type GroupOptions,
  type LanebusError,
  type Transport,
} from "../../index.ts";
import { sleep } from "../../support/time.ts";

export interface Step {
  key: string;
  n: number;
}

export const Keyed: EventDefinition<Step, Step> = defineEvent<Step>("step.keyed", { key: (step) => step.key });
export const Loose: EventDefinition<Step, Step> = defineEvent<Step>("step.loose");
export const Versioned: EventDefinition<Step, Step> = defineEvent<Step>("step.versioned", {
  key: (step) => step.key,
  version: (step) => step.n,
});

const validate = (value: unknown): { value: number } | { issues: { message: string }[] } =>
  typeof value === "number" ? { value } : { issues: [{ message: "not a number" }] };
/** Takes only numbers. */
export const Price = defineEvent("price", { schema: { "~standard": { version: 1, vendor: "test", validate } } });

const WAIT_LIMIT = 30_000;

/** Waits for a condition, and fails with what `describe` gives if it does not come. */
export async function until(
  condition: () => unknown,
  describe: () => unknown = () => condition.toString(),
): Promise<void> {
  const deadline = performance.now() + WAIT_LIMIT;
  for (let askedAt = performance.now(); !(await condition()); askedAt = performance.now()) {
    const now = performance.now();
    if (now > deadline) throw new Error(`Still waiting after ${WAIT_LIMIT} ms: ${inspect(describe())}`);
    // A costly question, asked without a rest, would take the cores from the work that it waits for.
    await sleep(Math.min(Math.max(10, 2 * (now - askedAt)), 250));
  }
}

/** Waits for a count to reach `goal`, and fails with how far it got. */
export function untilCount(goal: number, count: () => number): Promise<void> {
  return until(
    () => count() >= goal,
    () => `${count()} of ${goal}`,
  );
}

export function ascending(numbers: readonly number[]): number[] {
  return numbers.toSorted((a, b) => a - b);
}

export function range(count: number, first = 0): number[] {
  return Array.from({ length: count }, (_, index) => first + index);
}

/** A promise to open by hand. */
export function latch(): { opened: Promise<void>; open(): void } {
  let open = (): void => {};
  const opened = new Promise<void>((resolve) => {
    open = resolve;
  });
  return { opened, open };
}

/** Buses in a fresh namespace, which are all stopped together. */
export class Rig implements AsyncDisposable {
  readonly namespace: string = `t${randomUUID().slice(0, 13)}`;
  /** What the buses reported through `onError`. */
  readonly errors: Error[] = [];
  readonly #transport: Transport;
  readonly #buses: Bus[] = [];
  readonly #namespaces = new Set<string>();

  constructor(transport: Transport) {
    this.#transport = transport;
  }

  bus(options: Partial<BusOptions> = {}): Bus {
    const bus = createBus({
      transport: this.#transport,
      namespace: this.namespace,
      logger: { warn() {}, error() {} },
      ...options,
      hooks: { onError: (error) => this.errors.push(error), ...options.hooks },
    });
    this.#buses.push(bus);
    this.#namespaces.add(options.namespace ?? this.namespace);
    return bus;
  }

  /** A started bus. */
  async instance(define: (bus: Bus) => unknown, options?: Partial<BusOptions>): Promise<Bus> {
    const bus = this.bus(options);
    define(bus);
    await bus.start();
    return bus;
  }

  /** A started instance of group "g", with one handler. */
  consumer<Data = Step>(
    event: EventDefinition<Data, Data> | string,
    options: GroupOptions,
    handler: (data: Data, ctx: Context) => unknown,
  ): Promise<Bus> {
    return this.instance((bus) => bus.group("g", options).on(event as EventDefinition<Data, Data>, handler));
  }

  /** Stops the buses, and deletes every namespace that they have used. */
  async deleteNamespaces(): Promise<void> {
    await this[Symbol.asyncDispose]();
    for (const namespace of this.#namespaces) {
      await this.bus({ namespace })
        .deleteNamespace({ storeRows: "delete" })
        .catch((error: LanebusError) => {
          if (error.code !== "UNKNOWN_NAMESPACE") throw error;
        });
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all(this.#buses.map((bus) => bus.stop({ timeout: 500 })));
  }
}

/** Publishes steps 1 to `count` of each key, without waiting in between. */
export async function publishSteps(bus: Bus, keys: readonly string[], count: number, event = Keyed): Promise<void> {
  await Promise.all(range(count, 1).flatMap((n) => keys.map((key) => bus.publish(event, { key, n }))));
}

export function keysNamed(count: number): string[] {
  return range(count).map((index) => `k${index}`);
}

export async function statsOf(bus: Bus, group: string): Promise<{ backlog: number; dead: number; instances: number }> {
  const stats = (await bus.stats()).groups.find(({ name }) => name === group);
  if (!stats) throw new Error(`stats() does not list "${group}"`);
  return { backlog: stats.backlog, dead: stats.dead, instances: stats.instances };
}

export function untilSettled(bus: Bus, group: string): Promise<void> {
  return until(async () => (await statsOf(bus, group)).backlog === 0);
}

export function untilDead(bus: Bus, group: string, count: number): Promise<void> {
  return until(async () => (await statsOf(bus, group)).dead === count);
}

export function untilParked(bus: Bus, group: string, wanted: { keys: number; events: number }): Promise<void> {
  let parked: unknown;
  const isReached = async (): Promise<boolean> => {
    parked = (await bus.stats()).groups.find(({ name }) => name === group)?.parked;
    return isDeepStrictEqual(parked, wanted);
  };
  return until(isReached, () => parked);
}

/** Waits until the instances own the partitions of their first group evenly. */
export function untilBalanced(buses: readonly Bus[], partitions = 16): Promise<void> {
  const owned = (): number[] => buses.map((bus) => bus.health().groups[0]?.partitions.length ?? 0);
  const total = (): number => owned().reduce((sum, count) => sum + count, 0);
  return until(() => total() === partitions && Math.max(...owned()) - Math.min(...owned()) <= 1, owned);
}

export type Cases = Record<string, (rig: Rig) => Promise<void>>;
