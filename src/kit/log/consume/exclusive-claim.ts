import type { Entry, Interest, Reader, RouteLog } from "../../../port/driver.ts";
import type { RouteStore } from "../../../port/route-store.ts";
import type { Claim, Delivery, FetchLimit, History } from "../../../port/transport.ts";
import { Reopening } from "../../reopening.ts";
import { BaseClaim, type ClaimSetup } from "./base-claim.ts";
import type { Progress } from "./progress.ts";

const FIRST_FETCH = 8;
const LARGEST_FETCH = 256;
const MOST_FOR_SKIPPING = 256;

/** What a broker need send of a route. */
export interface Interests {
  /** Covers all that the claim `matches` past the position. It is the same object for as long as that is the same. */
  after(position: number): Interest | undefined;
  /** Are called at once when the bindings change. */
  readonly listeners?: Set<() => void>;
}

export interface ExclusiveSetup extends ClaimSetup {
  readonly log: RouteLog;
  readonly interests?: Interests;
  readonly partition: number | undefined;
  readonly progress: Progress;
  readonly store?: RouteStore | undefined;
  /** The entries up to `through` were there when `count` owners in a row vanished. */
  readonly crashes?: { readonly count: number; readonly through: number } | undefined;
  changed(): void;
}

/** A route that this instance alone reads: first what the last owner left pending, then the rest in order. */
export class ExclusiveClaim extends BaseClaim implements Claim {
  readonly exclusive = true;
  readonly partition: number | undefined;
  readonly store: RouteStore | undefined;
  readonly #setup: ExclusiveSetup;
  readonly #readers: Reopening<Reader>;
  readonly #pending: number[];
  /** Of the latest reader. */
  #opened: { readonly interest: Interest | undefined; readonly stop: AbortController } | undefined;
  #largest: number | undefined;
  /** Entries that did not match in the last read. They cost no handler, so the next read asks for more. */
  #skipped = 0;

  constructor(setup: ExclusiveSetup) {
    super(setup);
    this.partition = setup.partition;
    this.store = setup.store;
    this.#setup = setup;
    this.#pending = setup.progress.snapshot().pending;
    this.#readers = new Reopening(() => this.#open(), this.draining, setup.faults);
    this.draining.addEventListener("abort", this.#stopIfOutdated);
    setup.interests?.listeners?.add(this.#stopIfOutdated);
  }

  async read(limit: FetchLimit): Promise<readonly Delivery[]> {
    const { progress, matches, changed } = this.#setup;
    if (this.#pending.length > 0) {
      const entries = await this.#readPending(limit);
      if (entries.length > 0) return entries;
    }
    const matched: Entry[] = [];
    while (matched.length === 0) {
      const events = limit.events + Math.min(2 * this.#skipped, limit.spare ?? 0, MOST_FOR_SKIPPING);
      const entries = await this.#readers.use((reader) => reader.read({ events, bytes: limit.bytes }));
      if (!entries || !this.mayRead) break;
      if (this.#opened?.stop.signal.aborted) {
        // It may have left out what the group now collects, so nothing that it says counts.
        await this.#readers.close();
        continue;
      }
      for (const entry of entries) {
        if (entry.position <= progress.position) continue;
        const wanted = matches(entry);
        progress.read(entry.position, wanted);
        if (wanted) matched.push(entry);
      }
      this.#skipped = entries.length - matched.length;
      const passed = this.#readers.reader?.passed ?? 0;
      const hasLeftOut = passed > progress.position;
      if (hasLeftOut) progress.read(passed, false);
      if (hasLeftOut || this.#skipped > 0) changed();
      this.#stopIfOutdated();
    }
    return matched;
  }

  ack(delivery: Delivery): void {
    this.#setup.progress.ack((delivery as Entry).position);
    this.#setup.changed();
  }

  history(delivery: Delivery): History | undefined {
    const { position } = delivery as Entry;
    const { progress, crashes } = this.#setup;
    const attempts = progress.attemptsAt(position);
    if (crashes && position <= crashes.through) return { attempts, crashes: crashes.count };
    return attempts === 0 ? undefined : { attempts, crashes: 0 };
  }

  recordAttempts(delivery: Delivery, attempts: number): void {
    this.#setup.progress.setAttempts((delivery as Entry).position, attempts);
    this.#setup.changed();
  }

  close(): Promise<void> {
    this.draining.removeEventListener("abort", this.#stopIfOutdated);
    this.#setup.interests?.listeners?.delete(this.#stopIfOutdated);
    return this.#readers.close();
  }

  #open(): Promise<Reader> {
    const { log, progress, interests } = this.#setup;
    this.#opened = { interest: interests?.after(progress.position), stop: new AbortController() };
    return log.open(progress.position, this.#opened.stop.signal, this.#opened.interest);
  }

  readonly #stopIfOutdated = (): void => {
    const { progress, interests } = this.#setup;
    if (this.draining.aborted || this.#opened?.interest !== interests?.after(progress.position))
      this.#opened?.stop.abort();
  };

  /** Goes on to the last entry that failed, if that fits, so that no early version overtakes a rerun that is unread. */
  async #readPending(limit: FetchLimit): Promise<Entry[]> {
    const lastFailed = this.#setup.progress.lastFailed();
    const entries: Entry[] = [];
    let { bytes } = limit;
    while (this.#pending.length > 0 && this.mayRead) {
      const failedAhead = (this.#pending[0] as number) <= lastFailed;
      const events = limit.events + (failedAhead ? (limit.spare ?? 0) : 0) - entries.length;
      if (entries.length > 0 && !(failedAhead && events > 0 && bytes > 0)) break;
      for (const entry of await this.#fetchPending({ events, bytes })) {
        entries.push(entry);
        bytes -= entry.body.length;
      }
    }
    return entries;
  }

  async #fetchPending(limit: FetchLimit): Promise<Entry[]> {
    const { log, progress } = this.#setup;
    // Sizes are unknown until fetched, so each fetch goes by the largest of the last one.
    const fitting = this.#largest === undefined ? FIRST_FETCH : Math.max(1, Math.floor(limit.bytes / this.#largest));
    const positions = this.#pending.splice(0, Math.min(fitting, LARGEST_FETCH, limit.events));
    const entries = await this.#readers.use(() => log.fetch(positions));
    if (!entries) return [];
    const found = new Set(entries.map((entry) => entry.position));
    for (const position of positions) if (!found.has(position)) progress.ack(position);
    if (found.size < positions.length) this.#setup.changed();
    this.#largest = Math.max(1, ...entries.map((entry) => entry.body.length));
    return entries;
  }
}
