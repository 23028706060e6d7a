import { randomUUID } from "node:crypto";
import { type FileHandle, open, unlink } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { messageOf } from "../support/describe.ts";
import { readJson, readText } from "../support/exact-json.ts";
import { Failure } from "./failure.ts";

const CHUNK_SIZE = 64 * 1024;
/** Far more than any event, and a bound on memory for a file with no line breaks. */
const MAX_LINE_BYTES = 16 * 1024 * 1024;
const NEWLINE = 0x0a;

export interface Line {
  /** From 1. */
  readonly number: number;
  readonly bytes: Uint8Array;
  /** The offset of the next line. */
  readonly end: number;
}

/** `name` says whose text it is, in the error. */
export function parseJson(text: string, name?: string): unknown {
  try {
    return readJson(text);
  } catch (error) {
    throw new Failure("INVALID_DATA", `${name ? `${name}: ` : ""}This is not JSON: ${messageOf(error)}.`);
  }
}

/** Undefined for a blank line. */
export function parseLine({ bytes }: Line): unknown {
  if (bytes.length > MAX_LINE_BYTES)
    throw new Failure("EVENT_TOO_LARGE", "It is over 16 MiB. Put each event on a line.");
  let text: string;
  try {
    text = readText(bytes).trim();
  } catch {
    throw new Failure("INVALID_DATA", "This is not UTF-8. Save the file in that encoding.");
  }
  if (text === "[" || text === "{") {
    throw new Failure(
      "INVALID_DATA",
      `Each event must be whole on one line. Convert with jq -c '${text === "[" ? ".[]" : "."}'.`,
    );
  }
  if (/[\]}]\r[[{]/.test(text))
    throw new Failure("INVALID_DATA", "The lines end in CR alone. Save the file with LF or CRLF.");
  return text === "" ? undefined : parseJson(text);
}

async function spool(stream: AsyncIterable<Uint8Array>): Promise<FileHandle> {
  const path = join(tmpdir(), `lanebus-${randomUUID()}`);
  const file = await open(path, "wx+", 0o600);
  try {
    // Unlinked at once, so that nothing is left however the process ends.
    await unlink(path);
    await file.writeFile(stream as never);
    return file;
  } catch (error) {
    await file.close();
    throw error;
  }
}

/** Input that can be read twice in flat memory. What comes through a pipe is copied to a temporary file first. */
export class LineSource {
  /** What is appended to the file later was never checked, and is left out. */
  readonly size: number;
  readonly #file: FileHandle;

  private constructor(file: FileHandle, size: number) {
    this.#file = file;
    this.size = size;
  }

  /** "-" is standard input. */
  static async open(path: string): Promise<LineSource> {
    try {
      let file = path === "-" ? await spool(process.stdin) : await open(path);
      if (!(await file.stat()).isFile()) file = await spool(file.createReadStream());
      return new LineSource(file, (await file.stat()).size);
    } catch (error) {
      throw new Failure("USAGE", `Could not read ${path === "-" ? "standard input" : path}: ${messageOf(error)}.`);
    }
  }

  /** Gives the lines a chunk at a time. It ends early, with a line that is too long. */
  async *chunks(): AsyncGenerator<Line[]> {
    let rest: Buffer = Buffer.alloc(0);
    let number = 0;
    let position = 0;
    while (position < this.size && rest.length <= MAX_LINE_BYTES) {
      const buffer = Buffer.allocUnsafe(
        rest.length + Math.min(Math.max(CHUNK_SIZE, rest.length), this.size - position),
      );
      const offset = position - rest.copy(buffer);
      const { bytesRead } = await this.#file.read(buffer, rest.length, buffer.length - rest.length, position);
      if (bytesRead === 0) throw new Failure("FAILED", "The file was cut short while it was being read.");
      position += bytesRead;
      const bytes = buffer.subarray(0, position - offset);
      const lines: Line[] = [];
      let start = 0;
      for (let end = bytes.indexOf(NEWLINE); end >= 0; end = bytes.indexOf(NEWLINE, start)) {
        lines.push({ number: ++number, bytes: bytes.subarray(start, end), end: offset + end + 1 });
        start = end + 1;
      }
      rest = bytes.subarray(start);
      yield lines;
    }
    if (rest.length > 0) yield [{ number: number + 1, bytes: rest, end: position }];
  }

  close(): Promise<void> {
    return this.#file.close();
  }
}
