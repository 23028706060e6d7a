import type { Message } from "amqplib";
import { unavailable } from "../../../port/errors.ts";
import { ignore } from "../../../support/async.ts";
import { sleep } from "../../../support/time.ts";
import { Reply, tolerate } from "../client/errors.ts";
import { awaitVacancy } from "../client/lock.ts";
import type { Wire } from "../client/wire.ts";
import { QueueClaim } from "./claim.ts";
import { type Rescue, type RescueSetup, unwrap } from "./rescue.ts";

const RECOUNT_TIME = 5000;

/**
 * The reading, in order and under a lock, of a queue that other software fills. Only its head is ever rescued, so the
 * queue of rescued messages is the start of the same line, and is read first.
 */
export class ExternalClaim extends QueueClaim {
  /** Messages of the source that wait for the rescued ones before them. */
  readonly #behind = this.newSpool();
  readonly #ownQueue = (this.setup.rescue as RescueSetup).to;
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
    const { wire, source } = this.setup;
    await awaitVacancy(wire, source.queue);
    await this.#restoreOwnQueue();
    this.#earlier = (await awaitVacancy(wire, this.#ownQueue)) || (await this.#recount());
    await wire.subscribe(this.#ownQueue, source.prefetch as number, this.#ownConsumer);
    (this.rescue as Rescue).onMoved = (): void => this.#goOn();
    this.#goOn();
    await this.#sourceConsumer;
  }

  protected request(): void {}

  protected receive(message: Message): void {
    if (message.fields.consumerTag === this.#ownConsumer) {
      this.#offerCopy(message);
      this.#earlier--;
      if (message.properties.messageId === this.#awaited) this.#awaited = undefined;
    } else {
      const copy = this.#atHead ? (this.rescue as Rescue).take(message) : undefined;
      this.#atHead = copy !== undefined;
      if (copy) this.#awaited = copy;
      else this.#behind.push(message);
    }
    this.#goOn();
  }

  /** A second consumer would be given messages here. Cancelling is safe, since the lock keeps other readers away. */
  protected async awaitAcks(): Promise<void> {
    const { wire, source } = this.setup;
    await wire.channel.cancel(this.#ownConsumer);
    await wire.channel.checkQueue(this.#ownQueue);
    if (!this.#sourceConsumer) return;
    await wire.channel.cancel(await this.#sourceConsumer);
    await wire.channel.checkQueue(source.queue);
  }

  /** Through the registry, or a deletion of the group could come just before, and leave the queue behind. */
  async #restoreOwnQueue(): Promise<void> {
    const { access, to, repair } = this.setup.rescue as RescueSetup;
    const found = access.line.use(({ channel }) => channel.checkQueue(to));
    if (!(await found.catch(tolerate(Reply.notFound)))) await repair();
  }

  #offerCopy(message: Message): void {
    const id: unknown = message.properties.messageId;
    if (id !== undefined && this.#copies.has(id)) this.acks.ack(message);
    else this.offer(unwrap(message));
    this.#copies.add(id);
  }

  #goOn(): void {
    const { wire, source } = this.setup;
    const isClear = this.#awaited === undefined && !(this.rescue as Rescue).isMoving;
    if (isClear) for (let next = this.#behind.shift(); next; next = this.#behind.shift()) this.offer(next);
    if (this.#sourceConsumer || this.#earlier > 0 || this.draining.aborted) return;
    this.#sourceConsumer = wire.subscribe(source.queue, source.prefetch as number);
    // A refusal ends the channel, and so the claim.
    this.#sourceConsumer.catch(ignore);
  }

  /** A quorum queue that is slow to answer is counted as empty, and the source would then overtake it. */
  async #recount(): Promise<number> {
    const { wire, source } = this.setup;
    const { line } = (this.setup.rescue as RescueSetup).access;
    const known = await line.use((probe) => countByTaking(probe, this.#ownQueue, source.prefetch as number));
    if (known === 0) return 0;
    // What was taken comes back a moment after its channel has closed.
    for (const deadline = performance.now() + RECOUNT_TIME; performance.now() < deadline; await sleep(10)) {
      const { messageCount } = await wire.channel.checkQueue(this.#ownQueue);
      if (messageCount >= known) return messageCount;
    }
    throw unavailable(`The queue "${this.#ownQueue}" is slow to answer`);
  }
}

/**
 * For a channel that is then closed. A message that is given back goes behind all that came back before it, so those
 * are taken too, and left to the close. Nor can the first be kept: RabbitMQ 4 would return it after a consumer's.
 */
async function countByTaking(wire: Wire, queue: string, prefetch: number): Promise<number> {
  const { channel } = wire;
  const first = await channel.get(queue);
  if (!first) return 0;
  // If more came back than a reader takes, the rest would get ahead of that reader's returns.
  await channel.cancel(await wire.subscribe(queue, prefetch - 1));
  channel.nack(first);
  await channel.checkQueue(queue);
  return first.fields.messageCount + 1;
}
