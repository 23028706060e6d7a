import { LanebusError, unknownGroup } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { Outgoing } from "../../../port/transport.ts";
import { ignore, singleFlight } from "../../../support/async.ts";
import { afterUnref, endsWithin } from "../../../support/time.ts";
import type { Confirm, OutgoingMessage } from "../client/confirm-publisher.ts";
import { hasReply, inTime, Reply } from "../client/errors.ts";
import { DelayQueues } from "../delays/delays.ts";
import { headerOf, waitsOf } from "../delays/levels.ts";
import type { Services } from "../services.ts";
import { findGroup } from "../state/layout.ts";
import { SHORTEST_DELETION } from "../state/registry.ts";
import { INCARNATION, pack, packPlain } from "../storage/message.ts";
import { eventKey, groupKey } from "../storage/names.ts";
import { DUE_KEY } from "../storage/topology.ts";
import { FencingExchanges } from "./fencing.ts";

const REREADING_TIME = 5000;

type Result = LanebusError | undefined;

/** Appends events. */
export class RabbitAppender {
  /** For each group, the retries that this bus has put in the delay queues, where the broker cannot count them. */
  readonly retrying: Map<string, number> = new Map();
  readonly delays: DelayQueues;
  readonly fencing: FencingExchanges;
  readonly #services: Services;
  readonly #repairing = new Set<string>();
  #damaged = false;
  #readAt = -Infinity;

  constructor(services: Services) {
    this.#services = services;
    this.delays = new DelayQueues(services);
    this.fencing = new FencingExchanges(services);
    services.publisher.onMissing = this.#noteDamage;
  }

  async append(batch: readonly Outgoing[]): Promise<Result[]> {
    const calledAt = performance.now();
    if (this.#damaged || batch.some(({ delay }) => delay !== undefined))
      await inTime(this.#prepare(batch), slowToDeclare);
    const { term, deadline = Infinity } = batch[0] ?? {};
    if (term !== undefined) await inTime(this.fencing.open(term, deadline).catch(this.#fencingFailed), slowToDeclare);
    const now = this.#services.clock.now();
    const results = new Array<Result>(batch.length).fill(undefined);
    const messages: OutgoingMessage[] = [];
    const places: number[] = [];
    batch.forEach((event, index) => {
      try {
        messages.push(this.#outgoingOf(event, now, calledAt));
        places.push(index);
      } catch (error) {
        results[index] = error as LanebusError;
      }
    });
    const confirms = await (term === undefined
      ? this.#services.publisher.send(messages)
      : this.fencing.send(messages).catch(this.#fencingFailed));
    const missedGroup = places.some((index, at) => confirms[at] === "returned" && batch[index]?.to !== undefined);
    const explained = missedGroup && (await endsWithin(REREADING_TIME, this.#reread()));
    places.forEach((index, at) => {
      results[index] = this.#resultOf(batch[index] as Outgoing, confirms[at], explained);
    });
    return results;
  }

  readonly #noteDamage = (): void => {
    this.fencing.forget();
    this.#damaged = true;
    this.delays.forget();
  };

  readonly #fencingFailed = (error: unknown): never => {
    if (hasReply(error, Reply.notFound)) this.#noteDamage();
    throw error;
  };

  async #prepare(batch: readonly Outgoing[]): Promise<void> {
    if (this.#damaged) {
      await this.#services.registry.ensure();
      this.#damaged = false;
    }
    // A delay queue takes a message whether or not its group exists, so the layout has to say.
    // A retry comes from a member of the group, which hears of every change.
    const stale = performance.now() - this.#readAt > SHORTEST_DELETION;
    const doubtful = ({ to, delay, note }: Outgoing): boolean =>
      to !== undefined && delay !== undefined && ((stale && !note) || !findGroup(this.#services.registry.latest, to));
    if (batch.some(doubtful)) await this.#reread();
    await this.delays.extendTo(Math.max(...batch.map(longestWaitOf)));
  }

  readonly #reread = singleFlight(async (): Promise<void> => {
    const startedAt = performance.now();
    this.#readAt = -Infinity;
    await this.#services.registry.read();
    this.#readAt = startedAt;
  });

  #outgoingOf(
    { type, body, partition, to, delay, note, token, term, due }: Outgoing,
    now: number,
    calledAt: number,
  ): OutgoingMessage {
    // The envelope's own time will do if it was written just now, here, and by a clock that is right.
    const dated = delay === undefined && note === undefined && term === undefined && !this.#services.clock.corrects;
    const { content, options } = dated ? packPlain(body, type) : pack(body, type, due ?? now + (delay ?? 0), note);
    const key = to === undefined ? eventKey(partition, type) : groupKey(to, partition);
    if (delay === undefined) {
      const addressed = (to ?? term) === undefined ? options : { ...options, mandatory: true, messageId: token };
      const exchange = term === undefined ? this.#services.names.events : this.fencing.nameOf(term);
      return { exchange, key, content, options: addressed, token };
    }
    if (to !== undefined) {
      const group = findGroup(this.#services.registry.latest, to);
      if (!group) throw unknownGroup(to);
      if (note || calledAt - this.#readAt <= SHORTEST_DELETION) options.headers[INCARNATION] = group.incarnation;
    }
    const waits = waitsOf(delay);
    for (const wait of waits) options.headers[headerOf(wait)] = true;
    const exchange = this.#services.names.level(waits[0] ?? 0);
    return { exchange, key, content, options: { ...options, CC: DUE_KEY, mandatory: true, messageId: token }, token };
  }

  #resultOf({ to, delay, note }: Outgoing, confirm: Confirm, explained: boolean): Result {
    if (confirm === "returned" && delay !== undefined) {
      this.delays.forget();
      return new LanebusError("UNAVAILABLE", "A queue of delayed events is gone, and is being declared again.");
    }
    if (to === undefined) return confirm === "returned" ? undefined : confirm;
    if (!confirm && delay !== undefined && note !== undefined) this.#countRetry(to, delay);
    if (confirm !== "returned") return confirm;
    if (explained && this.#readAt > -Infinity) {
      const group = findGroup(this.#services.registry.latest, to);
      if (!group) return unknownGroup(to);
      // It has no instance just now, so no copy is owed.
      if (group.mode === "broadcast") return undefined;
      this.#repair(to);
    }
    return new LanebusError(
      "UNAVAILABLE",
      `A queue of group "${to}" is gone from the broker, and is being declared again.`,
    );
  }

  #repair(group: string): void {
    if (this.#repairing.has(group)) return;
    this.#repairing.add(group);
    void this.#services.registry
      .repair(group)
      .catch(ignore)
      .then(() => this.#repairing.delete(group));
  }

  #countRetry(group: string, delay: number): void {
    const add = (count: number): unknown => this.retrying.set(group, (this.retrying.get(group) ?? 0) + count);
    add(1);
    const away = waitsOf(delay).reduce((sum, wait) => sum + wait, 0);
    afterUnref(away, () => add(-1));
  }
}

function longestWaitOf({ delay }: Outgoing): number {
  try {
    return delay === undefined ? 0 : (waitsOf(delay)[0] ?? 0);
  } catch {
    // That event alone is refused, when it is packed.
    return 0;
  }
}

function slowToDeclare(): LanebusError {
  return unavailable("RabbitMQ is slow to declare what the event needs");
}
