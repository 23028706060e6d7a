import { setMaxListeners } from "node:events";
import type { FetchLimit } from "../../../../port/transport.ts";
import type { Bounds } from "../../storage/streams.ts";
import type { NatsEntry } from "../entry.ts";
import { messageMissing, type OrderedReader, readInOrder, type StreamView, startingAfter } from "../ephemeral.ts";
import { nextPosition } from "./lookup.ts";

const PULL: FetchLimit = { events: 256, bytes: 1024 * 1024 };

export interface StrandView extends StreamView {
  /** The stream's leader has said that nothing matches, which saves asking it to look. */
  readonly isAbsent: boolean;
}

interface Strand {
  readonly view: StreamView;
  readonly reader: OrderedReader<NatsEntry>;
  /** Read, and not given yet, since another strand may have an earlier one. */
  readonly entries: NatsEntry[];
  passed: number;
  /** By the server's count, which is not always right. */
  left: number;
}

/** Reads a stretch of a stream through a consumer for each filter, and gives the entries in the stream's order. */
export class Merge {
  readonly #strands: readonly Strand[];
  readonly #base: number;
  readonly #end: number;
  readonly #stop: AbortController;

  private constructor(strands: Strand[], { base, last }: Bounds, stop: AbortController) {
    this.#strands = strands;
    this.#base = base;
    this.#end = base + last;
    this.#stop = stop;
  }

  /** From `after` to the end of `bounds`. `onBacklog` is told of each filter that has much to give. */
  static async open(
    views: readonly StrandView[],
    after: number,
    bounds: Bounds,
    onBacklog: (filter: string) => void,
  ): Promise<Merge> {
    const stop = new AbortController();
    setMaxListeners(0, stop.signal);
    const strands: Strand[] = [];
    const merge = new Merge(strands, bounds, stop);
    const opening = views.map(async (view) => {
      const config = { filter_subject: view.filter, ...startingAfter(after, bounds) };
      const reader = await readInOrder(view, config, stop.signal, (...read) => view.entry(...read, bounds.base));
      const passed = view.isAbsent && reader.pending === 0 ? bounds.base + bounds.last : after;
      strands.push({ view, reader, entries: [], passed, left: reader.pending });
      if (reader.pending > 1) onBacklog(view.filter);
    });
    const failure = (await Promise.allSettled(opening)).find((result) => result.status === "rejected");
    if (!failure) return merge;
    await merge.close();
    throw failure.reason;
  }

  /** All up to here has been given. */
  get passed(): number {
    return Math.min(...this.#strands.map(({ passed }) => passed));
  }

  get isDone(): boolean {
    return this.passed >= this.#end;
  }

  /** Goes on with the strands that are furthest behind. An entry that matches two filters is given twice. */
  async read(): Promise<{ entries: NatsEntry[]; passed: number }> {
    const behind = this.passed;
    await Promise.all(this.#strands.filter(({ passed }) => passed === behind).map((strand) => this.#advance(strand)));
    const { passed } = this;
    const ready = this.#strands.flatMap(({ entries }) =>
      entries.splice(0, entries.findLastIndex(({ position }) => position <= passed) + 1),
    );
    return { entries: ready.sort((a, b) => a.position - b.position), passed };
  }

  async close(): Promise<void> {
    this.#stop.abort();
    await Promise.all(this.#strands.map(({ reader }) => reader.close()));
  }

  async #advance(strand: Strand): Promise<void> {
    if (strand.left <= 0 && (await nextPosition(strand.view, this.#base, strand.passed)) > this.#end) {
      strand.passed = this.#end;
      return;
    }
    // A pull arrives in pieces, and each piece alone would wake every route for a few events.
    let { events, bytes } = PULL;
    do {
      const entries = await strand.reader.readOnce(PULL);
      const last = entries.at(-1);
      if (!last) throw messageMissing();
      strand.entries.push(...entries);
      strand.left -= entries.length;
      strand.passed = Math.max(strand.passed, Math.min(last.position, this.#end));
      events -= entries.length;
      for (const { body } of entries) bytes -= body.length;
    } while (events > 0 && bytes > 0 && strand.left > 0);
  }
}
