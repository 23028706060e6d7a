import { LanebusError } from "../../errors.ts";
import { parseOrUndefined } from "../../support/fields.ts";
import { isRecord } from "../../support/options.ts";
import { aCount, aFlag, aNumber, aString, listOf, objectWith, optional, type Shape } from "../../support/shapes.ts";
import { toAscii } from "../../support/text.ts";
import { newWord } from "../../support/token.ts";

/** The pages `<id>-<from>` and on, up to but without `<id>-<to>`. */
type Run = [id: string, from: number, to: number];

export interface PageRef {
  readonly name: string;
  /** Its events. */
  readonly length: number;
  /** The stored pages that it takes. */
  readonly parts: number;
}

/** An event's place in a key's queue. */
export interface Slot {
  readonly page: PageRef;
  readonly index: number;
}

/** The events of one key that wait on the broker, apart from their route. It is stored as a line of the journal. */
export interface KeyQueue {
  readonly key: string;
  /** Events that are not settled. */
  size: number;
  /** Their pages, in order. */
  runs?: Run[] | undefined;
  /** For each page that has been begun: its events' failed attempts, or `SETTLED`. */
  marks?: Record<string, number[]> | undefined;
  /** The token of a letter that is about to be stored. Its event is not settled until the letter parks the key. */
  preparing?: string | undefined;
  /** The token of the dead letter that the events wait behind. */
  parkedBy?: string | undefined;
  /** A digest of that letter's event, if it came from the route. Its ack may be lost in a crash. */
  parkedEvent?: string | undefined;
  /** The version that that letter waited for. */
  missing?: number | undefined;
  /** That version has come, so the letter is to be replayed. */
  replayDue?: boolean | undefined;
  /** The token of the last letter that was replayed into the queue. */
  releasedBy?: string | undefined;
  /** How many owners in a row have had its first event in hand, and have not let go of it in good order. */
  holders?: number | undefined;
  /** Events that an earlier owner is still running, and the id of its lease on them. */
  running?: { lease: string; slots: Slot[] } | undefined;
}

export const SETTLED = -1;

const aRun: Shape<Run> = (run): run is Run => Array.isArray(run) && aString(run[0]) && aCount(run[1]) && aCount(run[2]);
const aSlot = objectWith<Slot>({
  page: objectWith<PageRef>({ name: aString, length: aCount, parts: aCount }),
  index: aCount,
});
const aKeyQueue = objectWith<KeyQueue>({
  key: aString,
  size: aCount,
  runs: optional(listOf(aRun)),
  marks: optional(
    (marks): marks is Record<string, number[]> => isRecord(marks) && Object.values(marks).every(listOf(aNumber)),
  ),
  preparing: optional(aString),
  parkedBy: optional(aString),
  parkedEvent: optional(aString),
  missing: optional(aNumber),
  replayDue: optional(aFlag),
  releasedBy: optional(aString),
  holders: optional(aCount),
  running: optional(objectWith({ lease: aString, slots: listOf(aSlot) })),
});

/** A key with no such queue takes its events straight from the route. */
export function isFinished({ size, parkedBy, preparing }: KeyQueue): boolean {
  return size === 0 && parkedBy === undefined && preparing === undefined;
}

export function writeJournal(queues: Iterable<KeyQueue>): string {
  return Array.from(queues, (queue) => `${toAscii(JSON.stringify(queue))}\n`).join("");
}

/** A key's last line is the one that counts. */
export function readJournal(text: string): Map<string, KeyQueue> {
  const queues = new Map<string, KeyQueue>();
  for (const line of text.split("\n").slice(0, -1)) {
    const queue = parseOrUndefined(line);
    if (!aKeyQueue(queue)) {
      const message = `The journal of parked keys on the broker is not as lanebus writes it, so its route waits. Find out what changed it, and put it back.`;
      throw new LanebusError("DAMAGED_RECORD", message);
    }
    if (isFinished(queue)) queues.delete(queue.key);
    else queues.set(queue.key, queue);
  }
  return queues;
}

/** Where each queue's next page goes. Every owner begins a run of its own, so that no name is ever used twice. */
const tails = new WeakMap<KeyQueue, { id: string; next: number }>();

/** Gives the name of a new page of `length` events. */
export function addPage(queue: KeyQueue, length: number, at: "front" | "back"): string {
  const tail = (at === "back" && tails.get(queue)) || { id: newWord(), next: 0 };
  const { id, next } = tail;
  const { runs = [] } = queue;
  const last = runs.at(-1);
  const added: Run[] = [[id, next, next + 1]];
  // A push would set room aside for sixteen more, for every parked key.
  if (at === "front") queue.runs = added.concat(runs);
  else if (last?.[0] === id && last[2] === next) last[2]++;
  else queue.runs = runs.concat(added);
  if (at === "back") tails.set(queue, { id, next: next + 1 });
  queue.size += length;
  return `${id}-${next}`;
}

export function* pageNames({ runs = [] }: KeyQueue): Generator<string> {
  for (const [id, from, to] of runs) for (let number = from; number < to; number++) yield `${id}-${number}`;
}

export function pageCount({ runs = [] }: KeyQueue): number {
  return runs.reduce((sum, [, from, to]) => sum + to - from, 0);
}

function holds([id, from, to]: Run, name: string): boolean {
  return name.startsWith(`${id}-`) && from <= numberOf(name) && numberOf(name) < to;
}

function numberOf(name: string): number {
  return Number(name.slice(name.indexOf("-") + 1));
}

export function removePage(queue: KeyQueue, name: string): void {
  const number = numberOf(name);
  const without = (run: Run): Run[] =>
    holds(run, name)
      ? [
          [run[0], run[1], number],
          [run[0], number + 1, run[2]],
        ]
      : [run];
  queue.runs = queue.runs?.flatMap(without).filter(([, from, to]) => from < to);
  delete queue.marks?.[name];
  // The size is too high if a page was lost.
  if (queue.runs?.length === 0) Object.assign(queue, { size: 0, runs: undefined, marks: undefined });
}

/** Undefined if the page is no longer the queue's. */
export function marksOf(queue: KeyQueue, { name, length }: PageRef): number[] | undefined {
  if (!queue.marks?.[name] && !queue.runs?.some((run) => holds(run, name))) return undefined;
  queue.marks ??= {};
  queue.marks[name] ??= new Array<number>(length).fill(0);
  return queue.marks[name];
}
