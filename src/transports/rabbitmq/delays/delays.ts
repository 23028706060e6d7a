import { unsupported } from "../../../port/errors.ts";
import { ignore, singleFlight } from "../../../support/async.ts";
import { afterUnref, sleep } from "../../../support/time.ts";
import { Reply, resourceLost, tolerate } from "../client/errors.ts";
import type { Access } from "../state/record-queue.ts";
import type { Registry } from "../state/registry.ts";
import { declareDueExchange, declareDueQueue, quorum } from "../storage/topology.ts";

const STEP = 16;
const RUNGS = 31;
/** A little over a year. */
const LONGEST_DELAY = STEP * (2 ** RUNGS - 1);
/** Nothing tells of a deleted rung that only the rung above it sends to. */
const INSPECTION_INTERVAL = 60_000;

/** Each rung costs the broker as much as a publish, so a delay may be this much longer if it then needs fewer. */
function slackOf(delay: number): number {
  return Math.min(delay / 32, 256);
}

/** The roundest number of steps within the slack. A longer delay never gets fewer, so it cannot overtake by this. */
function stepsOf(delay: number): number {
  const latest = Math.min(delay + slackOf(delay), LONGEST_DELAY);
  const roundedTo = (unit: number): number => Math.ceil(delay / unit) * unit;
  let unit = STEP;
  while (unit < latest && roundedTo(2 * unit) <= latest) unit *= 2;
  return roundedTo(unit) / STEP;
}

/** The waits that add up to a delay, longest first. */
export function waitsOf(delay: number): number[] {
  if (delay > LONGEST_DELAY) {
    throw unsupported("RabbitMQ", `delay: ${delay}`, `Use ${LONGEST_DELAY} or less, which is 397 days.`);
  }
  const bits = [...stepsOf(delay).toString(2)];
  return bits.flatMap((bit, index) => (bit === "1" ? STEP * 2 ** (bits.length - 1 - index) : []));
}

/** The wait of each rung, from the foot of the ladder. */
export function rungsTo(top: number): number[] {
  return Array.from({ length: RUNGS }, (_, rung) => STEP * 2 ** rung).filter((wait) => wait <= top);
}

export function headerOf(wait: number): string {
  return `lanebus-wait-${wait}`;
}

/**
 * Only the head of a queue expires, so each queue holds every message for the same time: a power of two. They form a
 * ladder. On each rung an exchange puts a message in the queue if a header asks for that, and else passes it down.
 * Equal delays take the same path, and so keep their order.
 */
export class Delays {
  readonly #access: Access;
  readonly #registry: Registry;
  #wanted = 0;
  #declared = 0;
  #kept = false;

  constructor(access: Access, registry: Registry) {
    this.#access = access;
    this.#registry = registry;
  }

  /** The exchange and the queue of a rung. */
  nameOf(wait: number): string {
    return this.#access.names.own(wait < STEP ? "due" : `wait/${wait}`);
  }

  reaches(wait: number): boolean {
    return wait <= this.#declared;
  }

  async extendTo(wait: number): Promise<void> {
    this.#wanted = Math.max(this.#wanted, wait);
    while (!this.reaches(wait)) await this.#declare();
  }

  forget(): void {
    this.#declared = 0;
  }

  /** Declares the whole ladder again now and then. Until then a lost rung holds up the messages that need it. */
  async keep(stop: AbortSignal): Promise<void> {
    if (this.#kept) return;
    this.#kept = true;
    while (!stop.aborted) {
      await sleep(INSPECTION_INTERVAL, stop, afterUnref);
      const { longestWait } = this.#registry.latest;
      if (longestWait === undefined || stop.aborted) continue;
      const redeclare = (): Promise<void> => {
        this.forget();
        return this.extendTo(longestWait);
      };
      await this.#registry.ensure().then(redeclare).catch(ignore);
    }
  }

  async #isWholeTo(top: number): Promise<boolean> {
    const checks = this.#access.line.use(async ({ channel }) => {
      for (const wait of rungsTo(top)) await channel.checkQueue(this.nameOf(wait));
    });
    return (await checks.then(() => true, tolerate(Reply.notFound))) ?? false;
  }

  readonly #declare = singleFlight(() =>
    this.#registry.hold(async (held) => {
      const { names, report } = this.#access;
      const { channel } = held.wire;
      const { longestWait = 0 } = held.value;
      if (this.#declared === 0 && !(await this.#isWholeTo(longestWait))) {
        report(resourceLost(`A queue of delayed events, under "${names.own("wait/")}", was gone`));
        this.#wanted = Math.max(this.#wanted, longestWait);
      }
      await declareDueExchange(channel, names);
      await declareDueQueue(channel, names);
      for (let wait = Math.max(STEP, 2 * this.#declared); wait <= this.#wanted; wait *= 2) {
        const [rung, below] = [this.nameOf(wait), this.nameOf(wait / 2)];
        const expiry = {
          "x-message-ttl": wait,
          "x-dead-letter-exchange": below,
          // The broker needs both, or it may lose a message between two rungs.
          "x-dead-letter-strategy": "at-least-once",
          "x-overflow": "reject-publish",
        };
        const asksForIt = { "x-match": "all", [headerOf(wait)]: true };
        await channel.assertExchange(rung, "headers", { alternateExchange: below });
        // This leads nowhere, but counts as a match. Without it, a rung that lost its queue would pass all down, early.
        await channel.bindExchange(rung, rung, "", asksForIt);
        await channel.assertQueue(rung, quorum(expiry));
        await channel.bindQueue(rung, rung, "", asksForIt);
        this.#declared = wait;
      }
      if (this.#declared > longestWait) await held.write({ ...held.value, longestWait: this.#declared });
    }),
  );
}
