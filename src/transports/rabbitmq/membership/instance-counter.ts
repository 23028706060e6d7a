import type { Options } from "amqplib";
import { endsWithin } from "../../../support/time.ts";
import { hasReply, Reply } from "../client/errors.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Session } from "../client/session.ts";

/** An instance is current if it has a handler for each of its group's bindings. */
export type Tier = "current" | "outdated";

const SPARES = 3;
/** RabbitMQ 4 takes a minute to say that a queue is out of reach. */
const ANSWER_TIME = 4000;
/** Well within the time that a handover waits for handlers, during which the instance still consumes its queues. */
const BRIEF_HANDLER_TIME = 250;
/** Not a quorum queue: those go on counting the consumers of a node that is down. */
const COUNTING_QUEUE: Options.AssertQueue = { expires: 60_000, arguments: { "x-queue-type": "classic" } };

/** A group's instances, counted as the consumers of an empty queue. That takes no publish, so no alarm can stop it. */
export class InstanceCounter {
  readonly #session: Session;
  readonly #group: string;
  /** The queues are out of reach while their node is down, so then all instances move on to the next pair. */
  spare = 0;

  constructor(session: Session, group: string) {
    this.#session = session;
    this.#group = group;
  }

  queueOf(tier: Tier, spare: number = this.spare): string {
    return this.#session.names.ofGroup(this.#group, `${tier}-${spare}`);
  }

  /** Its consumers are the instances that have left, and still run a handler. */
  get finishingQueue(): string {
    return this.#session.names.ofGroup(this.#group, "finishing");
  }

  async countAsFinishing(handlersEnded: Promise<void>): Promise<void> {
    if (await endsWithin(BRIEF_HANDLER_TIME, handlersEnded)) return;
    const queue = this.finishingQueue;
    await this.#session.connection.use(async (channel) => {
      await channel.answerOf(queue, ANSWER_TIME, channel.amqp.assertQueue(queue, COUNTING_QUEUE));
      await channel.subscribe(queue, 1);
      await handlersEnded;
    });
  }

  async count(channel: ManagedChannel, tier: Tier, spare?: number): Promise<number> {
    const queue = this.queueOf(tier, spare);
    return (await channel.answerOf(queue, ANSWER_TIME, channel.amqp.assertQueue(queue, COUNTING_QUEUE))).consumerCount;
  }

  delete(): Promise<void> {
    return this.#session.connection.use(async ({ amqp }) => {
      for (let spare = 0; spare <= SPARES; spare++) {
        for (const tier of ["current", "outdated"] as const) await amqp.deleteQueue(this.queueOf(tier, spare));
      }
      await amqp.deleteQueue(this.finishingQueue);
    });
  }

  /** Finds the first pair of queues that is in reach, and counts both. */
  async total(): Promise<number> {
    for (let spare = 0; ; spare++) {
      const counting = this.#session.connection.use(
        async (channel) =>
          (await this.count(channel, "current", spare)) + (await this.count(channel, "outdated", spare)),
      );
      if (!(await endsWithin(ANSWER_TIME, counting)) && spare < SPARES) continue;
      try {
        const total = await counting;
        this.spare = spare;
        return total;
      } catch (error) {
        if (!hasReply(error, Reply.notFound) || spare === SPARES) throw error;
      }
    }
  }
}
