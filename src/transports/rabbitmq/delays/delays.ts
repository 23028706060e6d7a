import { singleFlight } from "../../../support/async.ts";
import { every } from "../../../support/time.ts";
import { resourceLost } from "../client/errors.ts";
import type { Services } from "../services.ts";
import { declareDueExchange, declareDueQueue, plainQuorum } from "../storage/topology.ts";
import { headerOf, levelsTo, STEP } from "./levels.ts";

/** Nothing tells of a deleted level that only the level above it sends to. */
const INSPECTION_INTERVAL = 60_000;

/**
 * Only the head of a queue expires, so each queue holds every message for the same time: a power of two. These are the
 * delay levels. On each an exchange puts a message in the queue if a header asks for that, and else passes it down.
 * Equal delays take the same path, and so keep their order.
 */
export class DelayQueues {
  readonly #services: Services;
  #wanted = 0;
  #declared = 0;

  constructor(services: Services) {
    this.#services = services;
  }

  async extendTo(wait: number): Promise<void> {
    this.#wanted = Math.max(this.#wanted, wait);
    while (this.#declared < wait) await this.#declare();
  }

  forget(): void {
    this.#declared = 0;
  }

  /** Declares every level again now and then. Until then a lost level holds up the messages that need it. */
  keep(): Promise<void> {
    const { registry, closed } = this.#services;
    return every(INSPECTION_INTERVAL, closed, async () => {
      const { longestWait } = registry.latest;
      if (longestWait === undefined) return;
      await registry.ensure();
      this.forget();
      await this.extendTo(longestWait);
    });
  }

  readonly #declare = singleFlight(() =>
    this.#services.registry.hold(async (held) => {
      const { names, connection, report } = this.#services;
      const { amqp } = held.channel;
      const { longestWait = 0 } = held.value;
      const queues = levelsTo(longestWait).map((wait) => names.level(wait));
      if (this.#declared === 0 && !(await connection.hasQueues(queues))) {
        report(resourceLost(`A queue of delayed events, under "${names.own("wait/")}", was gone`));
        this.#wanted = Math.max(this.#wanted, longestWait);
      }
      await declareDueExchange(amqp, names);
      await declareDueQueue(amqp, names);
      for (let wait = Math.max(STEP, 2 * this.#declared); wait <= this.#wanted; wait *= 2) {
        const [level, below] = [names.level(wait), names.level(wait / 2)];
        const expiry = {
          "x-message-ttl": wait,
          "x-dead-letter-exchange": below,
          // The broker needs both, or it may lose a message between two levels.
          "x-dead-letter-strategy": "at-least-once",
          "x-overflow": "reject-publish",
        };
        const asksForIt = { "x-match": "all", [headerOf(wait)]: true };
        await amqp.assertExchange(level, "headers", { alternateExchange: below });
        // This leads nowhere, but counts as a match. Without it, a level that lost its queue would pass all down, early.
        await amqp.bindExchange(level, level, "", asksForIt);
        await amqp.assertQueue(level, plainQuorum(expiry));
        await amqp.bindQueue(level, level, "", asksForIt);
        this.#declared = wait;
      }
      if (this.#declared > longestWait) await held.write({ ...held.value, longestWait: this.#declared });
    }),
  );
}
