import { LEASE_TIME } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { afterUnref, sleep } from "../../../support/time.ts";
import { hasReply, Reply } from "./errors.ts";
import type { ManagedChannel } from "./managed-channel.ts";

const POLL_INTERVAL = 250;

type Finding = "gone" | "held" | "stranded";

interface Channels {
  use<T>(work: (channel: ManagedChannel) => Promise<T>): Promise<T>;
}

/**
 * Tells what has become of exclusive queues. Khepri, the metadata store of RabbitMQ 4.2 and later, keeps those of a
 * node that is down: they stay locked, and a check of one goes unanswered for a minute. Such a queue is **stranded**
 * once it has been silent for a lease, since its owner is connected to the same node and has lost its own by then.
 */
export class ExclusiveQueues {
  readonly #connection: Channels;
  /** Until the broker answers them. */
  readonly #checks = new Map<string, Promise<Finding>>();
  readonly #stranded = new Set<string>();

  constructor(connection: Channels) {
    this.#connection = connection;
  }

  /** False again as soon as the broker answers the check that found it so. */
  isStranded(queue: string): boolean {
    return this.#stranded.has(queue);
  }

  check(queue: string): Promise<Finding> {
    const finding = this.#checks.get(queue) ?? this.#check(queue);
    this.#checks.set(queue, finding);
    return finding;
  }

  /** Waits until the queue is gone or stranded, for about `patience` at most. */
  async awaitRelease(queue: string, patience: number): Promise<void> {
    const deadline = performance.now() + patience;
    while ((await this.check(queue)) === "held" && performance.now() < deadline) await sleep(POLL_INTERVAL);
  }

  #check(queue: string): Promise<Finding> {
    return new Promise((resolve, reject) => {
      let answered = false;
      const giveUp = async (): Promise<void> => {
        // The silence must be the queue's, and not that of our own connection.
        await this.#connection.use(async () => {});
        await sleep(POLL_INTERVAL, undefined, afterUnref);
        if (answered) return;
        this.#stranded.add(queue);
        resolve("stranded");
      };
      let cancel = ignore;
      const end = (): void => {
        answered = true;
        cancel();
        this.#stranded.delete(queue);
      };
      this.#connection
        .use(({ amqp }) => {
          cancel = afterUnref(LEASE_TIME, () => giveUp().catch(reject));
          return amqp.checkQueue(queue).finally(end);
        })
        .finally(() => {
          end();
          this.#checks.delete(queue);
        })
        .then(
          () => resolve("held"),
          (error: unknown) => {
            if (hasReply(error, Reply.locked)) resolve("held");
            else if (hasReply(error, Reply.notFound)) resolve("gone");
            else reject(error);
          },
        );
    });
  }
}
