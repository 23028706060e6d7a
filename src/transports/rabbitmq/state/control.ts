import type { Message } from "amqplib";
import type { LanebusError } from "../../../errors.ts";
import { Condition, ignore, onAbort } from "../../../support/async.ts";
import { endsWithin, sleep } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { translate } from "../client/errors.ts";
import type { Wire } from "../client/wire.ts";
import { PRIVATE } from "../storage/topology.ts";
import { type Access, parseRecord } from "./record-queue.ts";
import { LAYOUT_KEY, type Layout, type Registry } from "./registry.ts";

const RETRY_PAUSE = 250;
const TELLING_TIME = 300;
export const SEATS_KEY = "seats";
export const CENSUS_KEY = "census";

/** Binds a private queue to the control exchange, and gives its deliveries to the wire. */
export async function listenTo({ names }: Access, { channel }: Wire, keys: readonly string[]): Promise<void> {
  const queue = names.own(`inbox/${newToken()}`);
  await channel.assertQueue(queue, PRIVATE);
  for (const key of keys) await channel.bindQueue(queue, names.control, key);
  await channel.consume(queue, ignore, { noAck: true });
}

/** For news that only saves time, so its loss is no fault. */
export async function tell({ names, outlet }: Access, key: string, value: unknown): Promise<void> {
  await endsWithin(TELLING_TIME, outlet.sendJson(names.control, key, value, { persistent: false }));
}

/** Puts a question to whoever listens on `key`, and passes on the answers until `hear` is true or the time is up. */
export function ask<Answer>(
  access: Access,
  key: string,
  time: number,
  hear: (answer: Answer) => boolean,
): Promise<void> {
  const asking = access.line.use(async (wire) => {
    const replyKey = `census/${newToken()}`;
    const complete = new Condition();
    wire.onDelivery = ({ content }): void => {
      if (hear(JSON.parse(content.toString()))) complete.notify();
    };
    await listenTo(access, wire, [replyKey]);
    const answered = wire.race(complete.wait()).catch(ignore);
    await access.outlet.sendJson(access.names.control, key, replyKey, { persistent: false });
    await endsWithin(time, answered);
  });
  return asking.catch(ignore);
}

/** Answers `ask` on `key`, through a private queue that the wire consumes already. */
export async function answer(
  access: Access,
  wire: Wire,
  queue: string,
  key: string,
  compose: () => Promise<unknown>,
): Promise<void> {
  wire.onDelivery = (message): void => {
    if (wire.ended.aborted) return;
    wire.channel.ack(message);
    compose()
      .then((value) => tell(access, JSON.parse(message.content.toString()), value))
      .catch(ignore);
  };
  await wire.channel.bindQueue(queue, access.names.control, key);
}

interface ControlHandlers {
  seatsChanged(group: string): void;
  /** Gives this bus's answer to a census. */
  census(): unknown;
}

/** Where a consuming bus hears from the others: of a new layout, of instances that come and go, and of a census. */
export class ControlListener {
  readonly #access: Access;
  readonly #registry: Registry;
  readonly #handlers: ControlHandlers;
  readonly #stop: AbortSignal;
  #first: Promise<void> | undefined;

  constructor(access: Access, registry: Registry, handlers: ControlHandlers, stop: AbortSignal) {
    this.#access = access;
    this.#registry = registry;
    this.#handlers = handlers;
    this.#stop = stop;
  }

  /** Once this resolves, no change of the layout is missed. */
  open(): Promise<void> {
    this.#first ??= new Promise((resolve, reject) => void this.#run(resolve, reject));
    return this.#first;
  }

  async #run(opened: () => void, failed: (error: LanebusError) => void): Promise<void> {
    let everOpen = false;
    const listen = async (wire: Wire): Promise<void> => {
      if (everOpen) await this.#registry.ensure();
      wire.onDelivery = (message): void => this.#hear(message);
      await listenTo(this.#access, wire, [LAYOUT_KEY, SEATS_KEY, CENSUS_KEY]);
      await this.#registry.read();
      everOpen = true;
      opened();
      await new Promise<void>((resolve) => onAbort(wire.ended, resolve));
    };
    while (!this.#stop.aborted) {
      const error = await this.#access.line.use(listen).catch(translate);
      if (error && !everOpen) {
        this.#first = undefined;
        return failed(error);
      }
      await sleep(RETRY_PAUSE, this.#stop);
    }
    opened();
  }

  #hear(message: Message): void {
    const { fields, content } = message;
    // Both are a JSON string with nothing in it to escape.
    const word = (): string => content.toString().slice(1, -1);
    if (fields.routingKey === SEATS_KEY) this.#handlers.seatsChanged(word());
    else if (fields.routingKey === CENSUS_KEY) void tell(this.#access, word(), this.#handlers.census());
    else {
      const layout = parseRecord<Layout>(message);
      if (layout) this.#registry.hear(layout);
    }
  }
}
