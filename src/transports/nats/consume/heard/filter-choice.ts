import type { FetchLimit } from "../../../../port/transport.ts";
import type { NatsEntry } from "../entry.ts";

/** How much of a route is judged at a time. */
const SAMPLE: FetchLimit = { events: 64, bytes: 1024 * 1024 };
/** A group that hears more of a route than this gains too little by filters. */
const LARGEST_PART = 1 / 4;
/**
 * With several filters, the server finds a message by walking the stream once for each subject that has one waiting.
 * So with more subjects than these, and more messages waiting, it would sooner send the whole route.
 */
const FEW_SUBJECTS = 2;
const FEW_WAITING = 64;

/** Judges, from what a route's reader is sent, whether it should have the server filter. At first it should not. */
export class FilterChoice {
  filters = false;
  readonly #hears: (entry: NatsEntry) => boolean;
  readonly #subjects = new Set<string>();
  #sample = { events: 0, bytes: 0, heard: 0 };

  constructor(hears: (entry: NatsEntry) => boolean) {
    this.#hears = hears;
  }

  /** Tells whether they have changed the choice. */
  observe(entries: readonly NatsEntry[]): boolean {
    const sample = this.#sample;
    for (const entry of entries) {
      sample.events++;
      sample.bytes += entry.body.length;
      if (!this.#hears(entry)) continue;
      sample.heard++;
      if (this.#subjects.size <= FEW_SUBJECTS) this.#subjects.add(entry.message.subject);
    }
    if (sample.events < SAMPLE.events && sample.bytes < SAMPLE.bytes) return false;
    this.#sample = { events: 0, bytes: 0, heard: 0 };
    const isCheap = this.#subjects.size <= FEW_SUBJECTS || (entries.at(-1) as NatsEntry).stamp.pending <= FEW_WAITING;
    const before = this.filters;
    this.filters = isCheap && (before || sample.heard <= LARGEST_PART * sample.events);
    return this.filters !== before;
  }
}
