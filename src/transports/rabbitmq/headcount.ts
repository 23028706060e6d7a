import type { Options } from "amqplib";
import { hasReply, Reply } from "./errors.ts";
import type { Access } from "./record-queue.ts";
import type { Wire } from "./wire.ts";

/** An instance is current if it has a handler for each of its group's bindings. */
export type Tier = "current" | "outdated";

const SPARES = 3;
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

  queueOf(tier: Tier): string {
    return this.#access.names.ofGroup(this.#group, `${tier}-${this.spare}`);
  }

  async count({ channel }: Wire, tier: Tier): Promise<number> {
    return (await channel.assertQueue(this.queueOf(tier), HEADCOUNT_QUEUE)).consumerCount;
  }

  /** Finds the first pair of queues that is in reach, and counts both. */
  async total(): Promise<number> {
    for (this.spare = 0; ; this.spare++) {
      try {
        return await this.#access.line.use(
          async (wire) => (await this.count(wire, "current")) + (await this.count(wire, "outdated")),
        );
      } catch (error) {
        if (!hasReply(error, Reply.notFound) || this.spare === SPARES) throw error;
      }
    }
  }
}
