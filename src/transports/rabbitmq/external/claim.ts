import type { Message } from "amqplib";
import { unavailable } from "../../../port/errors.ts";
import { ignore } from "../../../support/async.ts";
import { sleep } from "../../../support/time.ts";
import { awaitVacancy } from "../client/lock.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import { ChannelClaim } from "../consume/claim.ts";
import { unwrap } from "./message.ts";
import type { Rescue } from "./rescue.ts";

const RECOUNT_TIME = 5000;

/**
 * The reading, in order and under a lock, of a queue that other software fills. Only its head is ever rescued, so the
 * queue of rescued messages is the start of the same sequence, and is read first.
 */
export class ExternalClaim extends ChannelClaim {
  /** Messages of the source that wait for the rescued ones before them. */
  readonly #behind = this.newBuffer();
  readonly #rescue = this.rescue as Rescue;
  readonly #ownQueue = this.#rescue.to;
  readonly #ownConsumer = "rescued";
  #sourceConsumer: Promise<string> | undefined;
  /** How many that were rescued before this claim have yet to arrive. */
  #earlier = 0;
  /** The id of the last that this claim has rescued, until it arrives. */
  #awaited: string | undefined;
  #atHead = true;
  /** The ids of the copies that have arrived. One whose confirm was lost comes twice, and would set its key back. */
  readonly #copies = new Set<unknown>();

  async start(): Promise<void> {
    const { services, spec, channel, source } = this.setup;
    await awaitVacancy(channel, source.queue);
    // Through the registry, or a deletion of the group could come just before, and leave the queue behind.
    if (!(await services.connection.hasQueues([this.#ownQueue]))) await services.registry.repair(spec.name);
    this.#earlier = (await awaitVacancy(channel, this.#ownQueue)) || (await this.#recount());
    await channel.subscribe(this.#ownQueue, source.prefetch as number, this.#ownConsumer);
    this.#rescue.onMoved = (): void => this.#goOn();
    this.#goOn();
    await this.#sourceConsumer;
  }

  protected receive(message: Message): void {
    if (message.fields.consumerTag === this.#ownConsumer) {
      this.#offerCopy(message);
      this.#earlier--;
      if (message.properties.messageId === this.#awaited) this.#awaited = undefined;
    } else {
      const copy = this.#atHead ? this.#rescue.take(message) : undefined;
      this.#atHead = copy !== undefined;
      if (copy) this.#awaited = copy;
      else this.#behind.push(message);
    }
    this.#goOn();
  }

  /** A second consumer would be given messages here. Cancelling is safe, since the lock keeps other readers away. */
  protected override async awaitAcks(): Promise<void> {
    const { channel, source } = this.setup;
    await channel.amqp.cancel(this.#ownConsumer);
    await channel.amqp.checkQueue(this.#ownQueue);
    if (!this.#sourceConsumer) return;
    await channel.amqp.cancel(await this.#sourceConsumer);
    await channel.amqp.checkQueue(source.queue);
  }

  /** The nearest that there is without a cancel. A crash just after can repeat a little more. */
  protected override awaitAcksInPassing(): Promise<unknown> {
    return this.setup.channel.amqp.checkQueue(this.setup.source.queue);
  }

  #offerCopy(message: Message): void {
    const id: unknown = message.properties.messageId;
    if (id !== undefined && this.#copies.has(id)) this.acks.ack(message);
    else this.offer(unwrap(message));
    this.#copies.add(id);
  }

  #goOn(): void {
    const { channel, source } = this.setup;
    const isClear = this.#awaited === undefined && !this.#rescue.isMoving;
    if (isClear) for (let next = this.#behind.shift(); next; next = this.#behind.shift()) this.offer(next);
    if (this.#sourceConsumer || this.#earlier > 0 || this.draining.aborted) return;
    this.#sourceConsumer = channel.subscribe(source.queue, source.prefetch as number);
    // A refusal ends the channel, and so the claim.
    this.#sourceConsumer.catch(ignore);
  }

  /** A quorum queue that is slow to answer is counted as empty, and the source would then overtake it. */
  async #recount(): Promise<number> {
    const { services, channel, source } = this.setup;
    const known = await services.connection.use((probe) =>
      countByTaking(probe, this.#ownQueue, source.prefetch as number),
    );
    if (known === 0) return 0;
    // What was taken comes back a moment after its channel has closed.
    for (const deadline = performance.now() + RECOUNT_TIME; performance.now() < deadline; await sleep(10)) {
      const { messageCount } = await channel.amqp.checkQueue(this.#ownQueue);
      if (messageCount >= known) return messageCount;
    }
    throw unavailable(`The queue "${this.#ownQueue}" is slow to answer`);
  }
}

/**
 * For a channel that is then closed. A message that is given back goes behind all that came back before it, so those
 * are taken too, and left to the close. Nor can the first be kept: RabbitMQ 4 would return it after a consumer's.
 */
async function countByTaking(channel: ManagedChannel, queue: string, prefetch: number): Promise<number> {
  const { amqp } = channel;
  const first = await channel.get(queue);
  if (!first) return 0;
  // If more came back than a reader takes, the rest would get ahead of that reader's returns.
  await amqp.cancel(await channel.subscribe(queue, prefetch - 1));
  amqp.nack(first);
  await amqp.checkQueue(queue);
  return first.fields.messageCount + 1;
}
