import type { Channel, Options } from "amqplib";
import type { GroupSpec } from "../../../port/transport.ts";
import { OTHER_DISCONNECTED_TIMEOUT } from "../client/internals.ts";
import type { ManagedConnection } from "../client/managed-connection.ts";
import { bindingKey, groupKey, type Names, type RouteId, routesOf } from "./names.ts";

interface Site {
  readonly connection: ManagedConnection;
  readonly names: Names;
}

/** Each binding is a write that the broker answers by itself, so a group with more than this uses several channels. */
const BINDINGS_PER_CHANNEL = 200;
const MAX_BINDING_CHANNELS = 16;
/** Left unset, the limit drops a message on its 21st return in 4.x, and sends returns to the tail in 3.x. */
const NO_DELIVERY_LIMIT = 2 ** 31 - 1;

/**
 * RabbitMQ 4.3 otherwise keeps deliveries for a minute with a consumer whose node is lost. Earlier versions hand them on
 * at once, and the ownership fence is what makes that safe.
 */
const QUICK_FAILOVER = { "x-consumer-disconnected-timeout": 1000 };
const ONE_READER = { "x-single-active-consumer": true };

/** With no `QUICK_FAILOVER`, as 0.1.0 declares it. RabbitMQ 4.3 refuses to declare a queue again with another. */
export function plainQuorum(more?: object): Options.AssertQueue {
  return { arguments: { "x-queue-type": "quorum", "x-delivery-limit": NO_DELIVERY_LIMIT, ...more } };
}

export function quorum(more?: object): Options.AssertQueue {
  return plainQuorum({ ...QUICK_FAILOVER, ...more });
}

/** For a queue that 0.1.0 declares too. One that is there already is left as it is, with or without `QUICK_FAILOVER`. */
async function declareQueue(connection: ManagedConnection, queue: string, options: Options.AssertQueue): Promise<void> {
  try {
    await connection.use(({ amqp }) => amqp.assertQueue(queue, options));
  } catch (error) {
    if (!OTHER_DISCONNECTED_TIMEOUT.test(String(error))) throw error;
  }
}

/** Goes with its consumer, or its connection. */
export const PRIVATE: Options.AssertQueue = {
  exclusive: true,
  durable: false,
  autoDelete: true,
  arguments: { "x-queue-type": "classic" },
};

export async function declareRecordQueue({ connection, names }: Site, amqp: Channel, key: string): Promise<void> {
  await declareQueue(connection, names.own(key), quorum(ONE_READER));
  await amqp.bindQueue(names.own(key), names.control, key);
}

/** Where delayed events come out. Gives its name. */
export async function declareDueExchange(amqp: Channel, names: Names, into: string = names.events): Promise<string> {
  const { exchange } = await amqp.assertExchange(names.due, "fanout");
  await amqp.bindExchange(into, exchange, "");
  return exchange;
}

/** A second routing key, on every delayed event. */
export const DUE_KEY = "@due";

/**
 * A level keeps a message that reaches no queue, and a few of those would stop it. This queue takes every one, but only
 * through the main exchange. So while that is gone, what falls due is kept.
 */
export async function declareDueQueue(amqp: Channel, names: Names): Promise<void> {
  await amqp.assertQueue(names.due, plainQuorum({ "x-message-ttl": 1 }));
  await amqp.bindQueue(names.due, names.events, DUE_KEY);
}

/** Gives its name. */
export async function declareCopiesExchange(amqp: Channel, names: Names): Promise<string> {
  return (await amqp.assertExchange(names.copies, "topic")).exchange;
}

export type GroupShape = Pick<GroupSpec, "name" | "mode" | "external">;

export function ownsPartitions({ mode, external }: GroupShape): boolean {
  return mode === "ordered" && external === undefined;
}

/** The exchange that a route's owner stores through, and the queue of the route's pages. Both come and go. */
export function storeNames(names: Names, group: string, route: string): { gate: string; pages: string } {
  return { gate: names.ofGroup(group, `${route}/gate`), pages: names.ofGroup(group, `${route}/pages`) };
}

type Binding = readonly [queue: string, key: string];

/** The durable queues and bindings of one group. */
export class GroupTopology {
  /** Those that hold its backlog. A broadcast group has none: each instance brings its own. */
  readonly queues: string[];
  readonly dead: string;
  /** Where an ordered external group keeps what it has moved out of its source. */
  readonly rescued: string | undefined;
  /** An ordered group's parked and stuck keys. */
  readonly journal: string | undefined;
  readonly #connection: ManagedConnection;
  readonly #names: Names;
  readonly #shape: GroupShape;
  readonly #routes: RouteId[];

  constructor({ connection, names }: Site, partitions: number, shape: GroupShape) {
    this.#connection = connection;
    this.#names = names;
    this.#shape = shape;
    this.#routes = routesOf(partitions);
    const routes = ownsPartitions(shape) ? this.#routes : shape.mode === "broadcast" ? [] : [undefined];
    this.queues = routes.map((route) => names.ofGroup(shape.name, route));
    this.dead = names.ofGroup(shape.name, "dead");
    if (shape.mode === "ordered") this.journal = names.ofGroup(shape.name, "journal");
    if (shape.mode === "ordered" && shape.external !== undefined) this.rescued = names.ofGroup(shape.name, "rescued");
  }

  /** Those that its routes may have. */
  get stores(): ReturnType<typeof storeNames>[] {
    const routes = this.rescued ? ["source"] : this.journal ? this.#routes.slice(1).map(String) : [];
    return routes.map((route) => storeNames(this.#names, this.#shape.name, route));
  }

  /** Whether either of the two queues that are declared first is there. */
  async exists(): Promise<boolean> {
    for (const queue of [this.dead, ...this.queues.slice(0, 1)])
      if (await this.#connection.hasQueues([queue])) return true;
    return false;
  }

  /** `rebind` follows. */
  async declare(quickFailover = false): Promise<void> {
    const declare = (queue: string, more?: object): Promise<void> =>
      declareQueue(this.#connection, queue, (quickFailover ? quorum : plainQuorum)(more));
    for (const queue of [this.dead, this.rescued]) if (queue) await declare(queue);
    for (const [index, queue] of this.queues.entries()) await declare(queue, index === 0 ? undefined : ONE_READER);
    if (this.journal) await declareQueue(this.#connection, this.journal, quorum());
  }

  /** Fails if a queue is missing. */
  async rebind(amqp: Channel, patterns: readonly string[], exchange: string = this.#names.events): Promise<void> {
    await this.#each(amqp, this.#bindingsOf(patterns), (channel, [queue, key]) =>
      channel.bindQueue(queue, exchange, key),
    );
    // Here too, since a group that an earlier release created has none.
    if (this.journal) await amqp.assertQueue(this.journal, quorum());
  }

  /** Binds a broadcast instance's own queue. */
  async bind(amqp: Channel, queue: string, patterns: readonly string[]): Promise<void> {
    for (const exchange of [await declareCopiesExchange(amqp, this.#names), this.#names.events])
      for (const key of this.#allKeysOf(patterns, 0)) await amqp.bindQueue(queue, exchange, key);
  }

  async unbind(amqp: Channel, pattern: string): Promise<void> {
    for (const [index, queue] of this.queues.entries()) {
      for (const key of this.#keysOf([pattern], index)) await amqp.unbindQueue(queue, this.#names.events, key);
    }
  }

  /** Comes before `delete`. RabbitMQ 3.10 closes the connection of a publisher whose event meets a queue as it goes. */
  async unbindAll(amqp: Channel, patterns: readonly string[]): Promise<void> {
    const { events } = this.#names;
    await this.#each(amqp, this.#bindingsOf(patterns), (channel, [queue, key]) =>
      channel.unbindQueue(queue, events, key),
    );
  }

  async delete(amqp: Channel): Promise<void> {
    for (const queue of [...this.queues, this.dead, this.rescued, this.journal])
      if (queue) await amqp.deleteQueue(queue);
    for (const { gate, pages } of this.stores) {
      await amqp.deleteExchange(gate);
      await amqp.deleteQueue(pages);
    }
  }

  /** Deletes a broadcast instance's own queue, and unbinds it first for the reason of `unbindAll`. */
  async deleteCopy(amqp: Channel, queue: string, patterns: readonly string[]): Promise<void> {
    for (const exchange of [this.#names.copies, this.#names.events])
      for (const key of this.#allKeysOf(patterns, 0)) await amqp.unbindQueue(queue, exchange, key);
    await amqp.deleteQueue(queue);
  }

  async #each(
    amqp: Channel,
    bindings: Binding[],
    request: (amqp: Channel, binding: Binding) => Promise<unknown>,
  ): Promise<void> {
    const left = bindings.toReversed();
    const work = async (channel: Channel): Promise<void> => {
      try {
        for (let binding = left.pop(); binding; binding = left.pop()) await request(channel, binding);
      } catch (error) {
        left.length = 0;
        throw error;
      }
    };
    const length = Math.min(Math.ceil(left.length / BINDINGS_PER_CHANNEL), MAX_BINDING_CHANNELS) - 1;
    const more = Array.from({ length }, () => this.#connection.use((channel) => work(channel.amqp)));
    for (const result of await Promise.allSettled([work(amqp), ...more]))
      if (result.status === "rejected") throw result.reason;
  }

  #bindingsOf(patterns: readonly string[]): Binding[] {
    const ofQueue = (queue: string, index: number): Binding[] =>
      this.#allKeysOf(patterns, index).map((key) => [queue, key]);
    return [[this.dead, groupKey(this.#shape.name, "dead")], ...this.queues.flatMap(ofQueue)];
  }

  /** With those of the events that are sent to this group alone. */
  #allKeysOf(patterns: readonly string[], index: number): string[] {
    const routes = ownsPartitions(this.#shape) ? [this.#routes[index]] : this.#routes;
    return [...routes.map((route) => groupKey(this.#shape.name, route)), ...this.#keysOf(patterns, index)];
  }

  #keysOf(patterns: readonly string[], index: number): string[] {
    // An external group's patterns are about its source.
    if (this.#shape.external !== undefined) return [];
    return patterns.map((pattern) => bindingKey(ownsPartitions(this.#shape) ? this.#routes[index] : "*", pattern));
  }
}
