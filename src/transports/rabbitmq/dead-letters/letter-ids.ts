import { randomBytes } from "node:crypto";
import { invalidAsOf } from "../../../kit/dead-letters.ts";
import type { RabbitClock } from "../client/clock.ts";

const WRITER_LENGTH = 12;
/** Keeps an `asOf` short enough for a URL. */
const MAX_WRITERS = 32;
const OTHERS = "*";

const writers = new WeakMap<RabbitClock, string>();
let lastStamp = 0;

/** A stamp and the connection's name. Ids sort by age, since the queue itself does not keep its order. */
export function newId(clock: RabbitClock): string {
  const writer = writers.get(clock) ?? randomBytes(WRITER_LENGTH).toString("base64url");
  writers.set(clock, writer);
  lastStamp = Math.max(lastStamp + 1, Math.floor(clock.now()) * 1000);
  return `${lastStamp.toString(36).padStart(11, "0")}-${writer}`;
}

/** In epoch microseconds, by the writer's clock. */
export function stampOf(id: string): number {
  return Number.parseInt(id, 36) || 0;
}

function writerOf(id: string): string {
  const start = id.indexOf("-") + 1;
  return id.slice(start, start + WRITER_LENGTH);
}

/**
 * Tells the letters that a reading saw from later ones. No two clocks agree, so a later letter can have a lower stamp,
 * but never from the same writer. So this keeps each writer's last stamp, and one for all that wrote longest ago.
 */
export class Watermark {
  readonly #stamps = new Map<string, number>();
  #others = -1;

  static parse(asOf: string): Watermark {
    const mark = new Watermark();
    for (const [writer, stamp] of new URLSearchParams(asOf)) mark.#stamps.set(writer, Number(stamp));
    mark.#others = mark.#stamps.get(OTHERS) ?? Number.NaN;
    if (Number.isNaN(mark.#others)) throw invalidAsOf(asOf);
    mark.#stamps.delete(OTHERS);
    return mark;
  }

  covers(id: string): boolean {
    return stampOf(id) <= Math.max(this.#stamps.get(writerOf(id)) ?? -1, this.#others);
  }

  add(id: string): void {
    if (this.covers(id) || this.#stamps.set(writerOf(id), stampOf(id)).size <= MAX_WRITERS) return;
    const [writer, stamp] = [...this.#stamps].reduce((a, b) => (a[1] < b[1] ? a : b));
    this.#stamps.delete(writer);
    this.#others = stamp;
  }

  toString(): string {
    const stamps = [[OTHERS, this.#others], ...this.#stamps];
    return String(new URLSearchParams(stamps.map(([writer, stamp]): [string, string] => [`${writer}`, `${stamp}`])));
  }
}
