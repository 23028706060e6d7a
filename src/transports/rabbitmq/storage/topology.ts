import type { Channel, Options } from "amqplib";
import type { GroupSpec } from "../../../port/transport.ts";
import { bindingKey, groupKey, type Names, type RouteId, routesOf } from "./names.ts";

/** Left unset, the limit drops a message on its 21st return in 4.x, and sends returns to the tail in 3.x. */
const NO_DELIVERY_LIMIT = 2 ** 31 - 1;

export function quorum(more?: object): Options.AssertQueue {
  return { arguments: { "x-queue-type": "quorum", "x-delivery-limit": NO_DELIVERY_LIMIT, ...more } };
}

const ONE_READER: Options.AssertQueue = quorum({ "x-single-active-consumer": true });

/** Goes with its consumer, or its connection. */
export const PRIVATE: Options.AssertQueue = {
  exclusive: true,
  durable: false,
  autoDelete: true,
  arguments: { "x-queue-type": "classic" },
};

export async function declareRecordQueue(amqp: Channel, names: Names, key: string): Promise<void> {
  await amqp.assertQueue(names.own(key), ONE_READER);
  await amqp.bindQueue(names.own(key), names.control, key);
}

/** Where delayed events come out. Gives its name. */
export async function declareDueExchange(amqp: Channel, names: Names, into: string = names.events): Promise<string> {
  const { exchange } = await amqp.assertExchange(names.own("due"), "fanout");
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
  await amqp.assertQueue(names.own("due"), quorum({ "x-message-ttl": 1 }));
  await amqp.bindQueue(names.own("due"), names.events, DUE_KEY);
}

/** Holds a spare of the bindings of broadcast instances, which no record lists. Gives its name. */
export async function declareCopiesExchange(amqp: Channel, names: Names): Promise<string> {
  return (await amqp.assertExchange(names.own("copies"), "topic")).exchange;
}

export type GroupShape = Pick<GroupSpec, "name" | "mode" | "external">;

export function ownsPartitions({ mode, external }: GroupShape): boolean {
  return mode === "ordered" && external === undefined;
}

/** The exchange that a route's owner stores through, and the queue of the route's pages. Both come and go. */
export function storeNames(names: Names, group: string, route: string): { gate: string; pages: string } {
  return { gate: names.ofGroup(group, `${route}/gate`), pages: names.ofGroup(group, `${route}/pages`) };
}

/** The durable queues and bindings of one group. */
export class GroupTopology {
  /** Those that hold its backlog. A broadcast group has none: each instance brings its own. */
  readonly queues: string[];
  readonly dead: string;
  /** Where an ordered external group keeps what it has moved out of its source. */
  readonly rescued: string | undefined;
  /** An ordered group's parked and stuck keys. */
  readonly journal: string | undefined;
  readonly #names: Names;
  readonly #shape: GroupShape;
  readonly #routes: RouteId[];

  constructor(names: Names, partitions: number, shape: GroupShape) {
    this.#names = names;
    this.#shape = shape;
    this.#routes = routesOf(partitions);
    const routes = ownsPartitions(shape) ? this.#routes : shape.mode === "broadcast" ? [] : [undefined];
    this.queues = routes.map((route) => names.ofGroup(shape.name, route));
    this.dead = names.ofGroup(shape.name, "dead");
    if (shape.mode === "ordered") this.journal = names.ofGroup(shape.name, "journal");
    if (shape.mode === "ordered" && shape.external !== undefined) this.rescued = names.ofGroup(shape.name, "rescued");
  }

  async declare(amqp: Channel, patterns: readonly string[], exchange?: string): Promise<void> {
    for (const queue of [this.dead, this.rescued]) if (queue) await amqp.assertQueue(queue, quorum());
    for (const [index, queue] of this.queues.entries()) {
      await amqp.assertQueue(queue, index === 0 ? quorum() : ONE_READER);
    }
    await this.rebind(amqp, patterns, exchange);
  }

  /** Fails if a queue is missing. */
  async rebind(amqp: Channel, patterns: readonly string[], exchange: string = this.#names.events): Promise<void> {
    await amqp.bindQueue(this.dead, exchange, groupKey(this.#shape.name, "dead"));
    // Here, since a group that an earlier release created has none.
    if (this.journal) await amqp.assertQueue(this.journal, quorum());
    for (const [index, queue] of this.queues.entries()) await this.#bind(amqp, exchange, queue, patterns, index);
  }

  /** Binds a broadcast instance's own queue. */
  async bind(amqp: Channel, queue: string, patterns: readonly string[]): Promise<void> {
    for (const exchange of [await declareCopiesExchange(amqp, this.#names), this.#names.events])
      await this.#bind(amqp, exchange, queue, patterns, 0);
  }

  async unbind(amqp: Channel, pattern: string): Promise<void> {
    for (const [index, queue] of this.queues.entries()) {
      for (const key of this.#keysOf([pattern], index)) await amqp.unbindQueue(queue, this.#names.events, key);
    }
  }

  async delete(amqp: Channel): Promise<void> {
    for (const queue of [...this.queues, this.dead, this.rescued, this.journal])
      if (queue) await amqp.deleteQueue(queue);
    const stored = this.rescued ? ["source"] : this.journal ? this.#routes.slice(1).map(String) : [];
    for (const { gate, pages } of stored.map((route) => storeNames(this.#names, this.#shape.name, route))) {
      await amqp.deleteExchange(gate);
      await amqp.deleteQueue(pages);
    }
  }

  async #bind(
    amqp: Channel,
    exchange: string,
    queue: string,
    patterns: readonly string[],
    index: number,
  ): Promise<void> {
    const routes = ownsPartitions(this.#shape) ? [this.#routes[index]] : this.#routes;
    const keys = [...routes.map((route) => groupKey(this.#shape.name, route)), ...this.#keysOf(patterns, index)];
    for (const key of keys) await amqp.bindQueue(queue, exchange, key);
  }

  #keysOf(patterns: readonly string[], index: number): string[] {
    // An external group's patterns are about its source.
    if (this.#shape.external !== undefined) return [];
    return patterns.map((pattern) => bindingKey(ownsPartitions(this.#shape) ? this.#routes[index] : "*", pattern));
  }
}
