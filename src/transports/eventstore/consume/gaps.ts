import { hasCode, LanebusError } from "../../../errors.ts";
import { describe } from "../../../support/describe.ts";
import type { Streams } from "../storage/streams.ts";
import { type FeedEntry, isEvent } from "./entry.ts";

/** Instances that share a subscription see gaps all the time, and each check is a request. */
const CHECK_INTERVAL = 1000;

/**
 * A subscription passes over trimmed events without a word. A gap in the numbers shows that, unless the events went to
 * another consumer, and then they are as a rule still in the stream.
 */
export class Gaps {
  readonly #streams: Streams;
  readonly #stream: string;
  #unchecked: [from: number, to: number][] = [];
  #next = -1;
  #checkedAt = -Infinity;

  constructor(streams: Streams, stream: string) {
    this.#streams = streams;
    this.#stream = stream;
  }

  /** Every event below `floor` was settled before these were read. */
  note(entries: readonly FeedEntry[], floor: number): void {
    this.#next = Math.max(this.#next, floor);
    for (const entry of entries) {
      if (!isEvent(entry) || entry.positionStreamId !== this.#stream) continue;
      const number = entry.positionEventNumber;
      if (this.#next >= 0 && number > this.#next) this.#unchecked.push([this.#next, number]);
      this.#next = Math.max(this.#next, number + 1);
    }
  }

  /** What to report, if the events of a gap are gone. */
  async check(): Promise<LanebusError | undefined> {
    const start = this.#unchecked[0]?.[0];
    if (start === undefined || performance.now() - this.#checkedAt < CHECK_INTERVAL) return undefined;
    const first = await this.#streams.first(this.#stream, start).catch((error: unknown) => {
      if (!hasCode(error, "RESOURCE_LOST")) throw error;
    });
    const gone = this.#unchecked.reduce((sum, [from, to]) => sum + Math.max(0, Math.min(to, first ?? to) - from), 0);
    this.#unchecked = [];
    this.#checkedAt = performance.now();
    if (gone === 0) return undefined;
    return new LanebusError(
      "RESOURCE_LOST",
      `Skipped ${gone} of the events in ${describe(this.#stream)}, from number ${start} on, unless another consumer of the subscription had them: they were deleted or had expired. Nothing needs doing if that was meant.`,
    );
  }
}
