/** The text of a page of events: the number of its parts, a space, and JSON. Parts after the first have no number. */
import type { Page, Pages } from "../../port/route-store.ts";
import type { Body } from "../../port/transport.ts";
import { parseOrUndefined } from "../../support/fields.ts";
import { aString, listOf, where } from "../../support/shapes.ts";
import { piecesOf, toAscii } from "../../support/text.ts";
import { writeNote } from "../note.ts";
import type { Job } from "../schedule/job.ts";
import type { PageRef } from "./key-queue.ts";

const MOST_EVENTS = 256;
const MOST_BYTES = 64 * 1024;
const ROOM_FOR_NUMBER = 16;

/** The body is in base64. The origin is what `Connection.revive` takes, or empty. */
type Row = [type: string, note: string, origin: string, body: string];

export interface StoredEvent {
  readonly type: string;
  readonly note: string;
  readonly origin: string;
  readonly body: Body;
}

const someRows = listOf(where(listOf(aString), ({ length }) => length >= 4));

/** The jobs of each page. */
export function paginate(jobs: readonly Job[]): Job[][] {
  const pages: Job[][] = [];
  let bytes = Infinity;
  for (const job of jobs) {
    bytes += job.size;
    if (bytes > MOST_BYTES || pages.at(-1)?.length === MOST_EVENTS) {
      pages.push([]);
      bytes = job.size;
    }
    pages.at(-1)?.push(job);
  }
  return pages;
}

export function partNames({ name, parts }: Pick<PageRef, "name" | "parts">): string[] {
  return Array.from({ length: parts }, (_, part) => (part === 0 ? name : `${name}-${part}`));
}

export function writePage(name: string, jobs: readonly Job[], now: number, pageSize: number): Page[] {
  const rows = jobs.map((job): Row => {
    const { delivery } = job;
    // The time that a key is parked is no wait for a version.
    const note = { ...job.noteForCopy(now), gap: undefined };
    const origin = (!note.external && delivery.origin?.()) || "";
    return [delivery.type, writeNote(note), origin, Buffer.from(delivery.body).toString("base64")];
  });
  const pieces = piecesOf(toAscii(JSON.stringify(rows)), pageSize - ROOM_FOR_NUMBER);
  pieces[0] = `${pieces.length} ${pieces[0]}`;
  return partNames({ name, parts: pieces.length }).map((part, index) => ({
    name: part,
    text: pieces[index] as string,
  }));
}

/** Given its first part. Undefined if any is gone or damaged. */
export async function readPage(
  store: Pages,
  name: string,
  first: string | undefined,
): Promise<{ page: PageRef; events: StoredEvent[] } | undefined> {
  const [prefix, count] = /^(\d{1,6}) /.exec(first ?? "") ?? [];
  if (!first || !prefix) return undefined;
  const parts = Number(count);
  const rest = await Promise.all(
    partNames({ name, parts })
      .slice(1)
      .map((part) => store.getPage(part)),
  );
  const rows = parseOrUndefined(first.slice(prefix.length) + rest.join(""));
  if (rest.includes(undefined) || !someRows(rows) || rows.length === 0) return undefined;
  const events = (rows as Row[]).map(([type, note, origin, body]) => ({
    type,
    note,
    origin,
    body: Buffer.from(body, "base64"),
  }));
  return { page: { name, length: events.length, parts }, events };
}
