import { ignore } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { afterUnref, sleep } from "../../../support/time.ts";
import type { Services } from "../services.ts";
import { INCARNATION } from "../storage/message.ts";
import { groupKey } from "../storage/names.ts";
import type { GroupJournal } from "./journal.ts";

/**
 * Only a delivery tells a consumer that a partition is now its own, and a partition's key queues need their owner even
 * while it has no events. So while the journal shows any, a consumer that has had nothing sends the queue an
 * empty message. That is addressed to an earlier incarnation of the group, so every release passes over it.
 */
export class WakeUps {
  readonly #services: Services;
  readonly #group: string;
  readonly #journal: GroupJournal;
  readonly #sleepers = new Set<{ partition: number }>();
  readonly #backoff = new Backoff(100, 3000);
  #stop: AbortController | undefined;

  constructor(services: Services, group: string, journal: GroupJournal) {
    this.#services = services;
    this.#group = group;
    this.#journal = journal;
  }

  /** For as long as `waiting` lasts. */
  async during(partition: number, waiting: Promise<void>): Promise<void> {
    const sleeper = { partition };
    this.#sleepers.add(sleeper);
    this.#backoff.reset();
    this.#stop?.abort();
    this.#stop = new AbortController();
    void this.#run(this.#stop.signal);
    await waiting;
    this.#sleepers.delete(sleeper);
    if (this.#sleepers.size === 0) this.#stop.abort();
  }

  async #run(stop: AbortSignal): Promise<void> {
    const pause = (): Promise<void> => sleep(this.#backoff.next(), stop, afterUnref);
    for (await pause(); !stop.aborted; await pause()) await this.#wake().catch(ignore);
  }

  async #wake(): Promise<void> {
    const { publisher, names } = this.#services;
    const journals = await this.#journal.peek();
    const headers = { [INCARNATION]: `${this.#journal.incarnation.split("/")[0]}/-1` };
    for (const { partition } of [...this.#sleepers]) {
      if (!journals.get(String(partition))?.text) continue;
      await publisher.sendJson(names.events, groupKey(this.#group, partition), null, { headers });
    }
  }
}
