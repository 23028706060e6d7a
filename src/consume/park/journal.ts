import { NOTHING_STORED, type Page, type RouteStore } from "../../port/route-store.ts";
import { Condition, ignore, Mutex } from "../../support/async.ts";
import { sleep } from "../../support/time.ts";
import { isFinished, type KeyQueue, readJournal, writeJournal } from "./key-queue.ts";
import type { Persist } from "./persist.ts";

/** Progress that nothing waits for is stored this much later, as a route's acks are. */
const LAZY_TIME = 100;
/** The journal is written afresh after this many appends, or once most of its lines are outdated. */
const MOST_APPENDS = 200;
const SPARE_LINES = 2000;

interface JournalSetup {
  readonly store: RouteStore;
  readonly persist: Persist;
  /** Nothing is stored or called back after it. Most routes never commit, and so never have its signal made. */
  readonly stop: { readonly signal: AbortSignal };
  /** The last moment to add to a commit. */
  beforeCommit(): void;
  /** The key has no queue any more, on the broker either. */
  onFinished(key: string): void;
}

/** A route's key queues. Changes take effect here at once, and reach the broker in commits: pages first, then lines. */
export class Journal {
  readonly queues: Map<string, KeyQueue>;
  /** The queues that are not parked. */
  open = 0;
  readonly #setup: JournalSetup;
  readonly #counts = { ...NOTHING_STORED };
  readonly #changed = new Set<KeyQueue>();
  readonly #hurried = new Condition();
  readonly #removals = new Mutex();
  #pages: Page[] = [];
  #garbage: string[] = [];
  #callbacks: (() => void)[] = [];
  #isUrgent = false;
  #committing: Promise<void> | undefined;
  #appends: number;
  #lines = 0;
  #unfinished = 0;

  constructor(text: string, setup: JournalSetup) {
    this.queues = readJournal(text);
    this.#setup = setup;
    // How long the last owner's journal was is not known, so the first commit replaces it.
    this.#appends = text === "" ? 0 : MOST_APPENDS;
    for (const queue of this.queues.values()) this.#count(queue, 1);
  }

  /** Every change to a queue goes through here. It creates the queue if need be. */
  edit<T>(key: string, change: (queue: KeyQueue) => T): T {
    const queue = this.queues.get(key) ?? { key, size: 0 };
    this.queues.set(key, queue);
    this.#count(queue, -1);
    const result = change(queue);
    this.#count(queue, 1);
    this.#changed.add(queue);
    this.#committing ??= this.#run();
    if (isFinished(queue)) this.hurry();
    return result;
  }

  putPages(pages: readonly Page[]): void {
    for (const page of pages) this.#pages.push(page);
  }

  /** They go once the journal no longer names them. */
  removePages(names: readonly string[]): void {
    for (const name of names) this.#garbage.push(name);
  }

  /** Calls back once every change so far is stored, in the order of these calls. */
  afterCommit(callback: () => void): void {
    this.#callbacks.push(callback);
    this.hurry();
  }

  hurry(): void {
    this.#isUrgent = true;
    this.#hurried.notify();
    this.#committing ??= this.#run();
  }

  /** Resolves when nothing is left to store, or at `stop`. */
  async flush(): Promise<void> {
    if (this.#committing) this.hurry();
    await this.#committing;
    await this.#removals.run(ignore);
  }

  #count(queue: KeyQueue, sign: 1 | -1): void {
    if (!isFinished(queue)) this.#unfinished += sign;
    if (queue.parkedBy === undefined) {
      this.#counts.backlog += sign * queue.size;
      if (queue.size > 0) this.open += sign;
    } else {
      this.#counts.parkedKeys += sign;
      this.#counts.parkedEvents += sign * queue.size;
    }
  }

  async #run(): Promise<void> {
    const { store, stop } = this.#setup;
    const interval = store.appendInterval;
    // The changes of one tick share a commit.
    await undefined;
    while ((this.#isUrgent || this.#changed.size > 0) && !stop.signal.aborted) {
      if (!this.#isUrgent && interval > 0) await this.#hurried.waitAtMost(LAZY_TIME);
      const next = performance.now() + interval;
      await this.#commit();
      if (interval > 0 && performance.now() < next) await sleep(next - performance.now(), stop.signal);
    }
    this.#committing = undefined;
  }

  async #commit(): Promise<void> {
    const { store, persist, stop, beforeCommit, onFinished } = this.#setup;
    beforeCommit();
    const [changed, pages, garbage, callbacks] = [[...this.#changed], this.#pages, this.#garbage, this.#callbacks];
    this.#changed.clear();
    [this.#pages, this.#garbage, this.#callbacks, this.#isUrgent] = [[], [], [], false];
    const write = changed.length > 0 && this.#writeOf(changed);
    if (pages.length > 0) await persist(() => store.putPages(pages), stop.signal);
    if (write) await persist(write, stop.signal);
    if (stop.signal.aborted) return;
    for (const callback of callbacks) callback();
    for (const queue of changed) {
      if (!isFinished(queue) || this.#changed.has(queue)) continue;
      this.queues.delete(queue.key);
      onFinished(queue.key);
    }
    // What is left after a failure goes when the store is next cleared.
    if (garbage.length > 0 && this.#appends > 0)
      void this.#removals.run(() => store.removePages(garbage)).catch(ignore);
  }

  #writeOf(changed: readonly KeyQueue[]): () => Promise<void> {
    const { store } = this.#setup;
    const counts = { ...this.#counts };
    if (this.#unfinished === 0) {
      [this.#appends, this.#lines] = [0, 0];
      return () => store.clear();
    }
    const replace = this.#appends >= MOST_APPENDS || this.#lines > 2 * this.queues.size + SPARE_LINES;
    const queues = replace ? [...this.queues.values()] : changed;
    const text = writeJournal(queues);
    this.#appends = 1 + (replace ? 0 : this.#appends);
    this.#lines = queues.length + (replace ? 0 : this.#lines);
    return () => store.append(text, counts, replace);
  }
}
