import type { Options } from "amqplib";
import { unavailable } from "../../../port/errors.ts";
import { afterUnref, endsWithin } from "../../../support/time.ts";
import { hasReply, Reply } from "../client/errors.ts";
import type { Wire } from "../client/wire.ts";
import type { Access } from "../state/record-queue.ts";

/** An instance is current if it has a handler for each of its group's bindings. */
export type Tier = "current" | "outdated";

const SPARES = 3;
/** RabbitMQ 4 takes a minute to say that a queue is out of reach. */
const ANSWER_TIME = 4000;
/** Not a quorum queue: those go on counting the consumers of a node that is down. */
const HEADCOUNT_QUEUE: Options.AssertQueue = { expires: 60_000, arguments: { "x-queue-type": "classic" } };

/** A group's instances, counted as the consumers of an empty queue. That takes no publish, so no alarm can stop it. */
export class Headcount {
  readonly #access: Access;
  readonly #group: string;
  /** The queues are out of reach while their node is down, so then all instances move on to the next pair. */
  spare = 0;

  constructor(access: Access, group: string) {
    this.#access = access;
    this.#group = group;
  }

  queueOf(tier: Tier, spare: number = this.spare): string {
    return this.#access.names.ofGroup(this.#group, `${tier}-${spare}`);
  }

  /** A channel that waits for an answer hears nothing else, not even that its consumer is cancelled. So it is closed. */
  async count(wire: Wire, tier: Tier, spare?: number): Promise<number> {
    const queue = this.queueOf(tier, spare);
    const cancel = afterUnref(ANSWER_TIME, () => void wire.close(unavailable(`The queue "${queue}" did not answer`)));
    return (await wire.race(wire.channel.assertQueue(queue, HEADCOUNT_QUEUE)).finally(cancel)).consumerCount;
  }

  /** Finds the first pair of queues that is in reach, and counts both. */
  async total(): Promise<number> {
    for (let spare = 0; ; spare++) {
      const counting = this.#access.line.use(
        async (wire) => (await this.count(wire, "current", spare)) + (await this.count(wire, "outdated", spare)),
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
