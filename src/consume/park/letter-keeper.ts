import { partitionOf } from "../../event/partition.ts";
import type { Connection, StoredLetter } from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import { afterUnref, type Cancel } from "../../support/time.ts";
import { newToken } from "../../support/token.ts";
import type { ConsumerSettings } from "../settings.ts";
import { dropOf, parkTokenOf, type Release, replayOf } from "../settle/dead-letter.ts";
import type { KeyQueue } from "./key-queue.ts";
import type { Parking } from "./parking.ts";

const CHECK_INTERVAL = 60_000;
/** A check reads every dead letter, so checks may take only a hundredth of the time. */
const PAUSE_PER_CHECK_TIME = 100;
const RETRY_INTERVAL = 1000;

/** Frees the parked keys that need no operator. It does so as one would, by their routes, and so in order with them. */
export class LetterKeeper {
  readonly #settings: ConsumerSettings;
  readonly #connection: Connection;
  readonly #parkings: ReadonlySet<Parking>;
  /** The tokens whose letters the last check did not find. */
  #missed = new Set<string | undefined>();
  #cancelCheck: Cancel | undefined;
  #cancelRetry: Cancel | undefined;
  #taking: "no" | "yes" | "again" = "no";
  #stop = new AbortController();

  constructor(settings: ConsumerSettings, connection: Connection, parkings: ReadonlySet<Parking>) {
    this.#settings = settings;
    this.#connection = connection;
    this.#parkings = parkings;
  }

  /** Call when a key is parked, or found so. */
  watch(pause: number = CHECK_INTERVAL): void {
    // In real time, as other upkeep is: a test clock that advances by a month would make every check on the way.
    this.#cancelCheck ??= afterUnref(pause, async () => {
      const startedAt = performance.now();
      await this.#freeOrphans().catch(ignore);
      this.#cancelCheck = undefined;
      const next = Math.max(CHECK_INTERVAL, PAUSE_PER_CHECK_TIME * (performance.now() - startedAt));
      if (this.#parked().size > 0) this.watch(next);
    });
  }

  /** Replays the letters whose missing versions have come, and removes those whose events were never settled. */
  readonly takeDue = (): void => {
    if (this.#taking === "no") void this.#take();
    else this.#taking = "again";
  };

  /** When the instance has no route left. */
  stop(): void {
    this.#cancelCheck?.();
    this.#cancelRetry?.();
    this.#cancelCheck = undefined;
    this.#stop.abort();
    this.#stop = new AbortController();
  }

  #parked(): Map<string | undefined, KeyQueue> {
    const queues = [...this.#parkings].flatMap(({ journal }) => [...journal.queues.values()]);
    return new Map(queues.filter(({ parkedBy }) => parkedBy !== undefined).map((queue) => [queue.parkedBy, queue]));
  }

  async #take(): Promise<void> {
    const { signal } = this.#stop;
    this.#taking = "again";
    try {
      // The keys of one commit share a reading of the letters.
      for (await undefined; this.#taking === "again" && !signal.aborted; ) {
        this.#taking = "yes";
        const parked = this.#parked();
        const strays = new Map(
          [...this.#parkings].flatMap((parking) => [...parking.stray.keys()].map((token) => [token, parking])),
        );
        const isDue = (letter: StoredLetter): boolean => parked.get(parkTokenOf(letter))?.replayDue === true;
        const only = (letter: StoredLetter): boolean => isDue(letter) || strays.has(parkTokenOf(letter) as string);
        const letters = this.#connection.deadLetters(this.#settings.group);
        await letters.take({ only }, (page) => this.#send(page.filter(isDue).map(replayOf)), signal);
        for (const [token, parking] of signal.aborted ? [] : strays) parking.strayRemoved(token);
      }
    } catch {
      if (!signal.aborted) this.#cancelRetry = this.#settings.clock.after(RETRY_INTERVAL, this.takeDue);
    }
    const isWanted = this.#taking === "again" && signal.aborted && this.#parkings.size > 0;
    this.#taking = "no";
    if (isWanted) this.takeDue();
  }

  /** A letter can go with no word to its key: by the broker's own tools, or by a release that knows no parking. */
  async #freeOrphans(): Promise<void> {
    const { group } = this.#settings;
    const orphans = this.#parked();
    for (const parking of this.#parkings) for (const token of parking.orphans) orphans.delete(token);
    if (orphans.size === 0) return;
    await this.#connection.deadLetters(group).snapshot({ only: (letter) => orphans.delete(parkTokenOf(letter)) });
    // The first time, its replay may be on its way.
    const missedBefore = this.#missed;
    this.#missed = new Set(orphans.keys());
    for (const parking of this.#parkings) {
      const gone = [...parking.journal.queues.values()].filter(
        ({ parkedBy }) => orphans.has(parkedBy) && missedBefore.has(parkedBy),
      );
      const tokens = gone.map(({ parkedBy }) => parkedBy as string);
      for (const token of tokens) parking.orphans.add(token);
      await this.#send(gone.map(({ key }, at) => dropOf(key, tokens[at] as string))).catch(() => {
        for (const token of tokens) parking.orphans.delete(token);
      });
    }
  }

  async #send(releases: readonly Release[]): Promise<void> {
    const { partitions, batching } = this.#connection;
    const events = releases.map(({ key, ...release }) => ({
      ...release,
      partition: partitionOf(key ?? "", partitions),
      to: this.#settings.group,
      delay: undefined,
      token: newToken(),
    }));
    while (events.length > 0) {
      const error = (await this.#connection.append(events.splice(0, batching.size))).find(Boolean);
      if (error) throw error;
    }
  }
}
