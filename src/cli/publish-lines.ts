import { Condition } from "../support/async.ts";
import { type Failure, failureOf } from "./failure.ts";
import { type Line, type LineSource, parseLine } from "./json-lines.ts";

/** Unconfirmed at a time. */
const WINDOW = { events: 1024, bytes: 4 * 1024 * 1024 };

interface Outcome {
  /** Events that were confirmed. */
  count: number;
  /** The last line that was begun. */
  lastLine: number;
  /** Of the first line that failed. */
  failure?: Failure & { line: number };
}

/** Publishes each line in order, until one fails or `signal` aborts, and waits for those under way. */
export async function publishEach(
  source: LineSource,
  publish: (data: unknown) => Promise<unknown>,
  advance: (bytes: number) => void,
  signal?: AbortSignal,
): Promise<Outcome> {
  const outcome: Outcome = { count: 0, lastLine: 0 };
  const settled = new Condition();
  let events = 0;
  let bytes = 0;

  const send = async (line: Line): Promise<void> => {
    events++;
    bytes += line.bytes.length;
    try {
      const data = parseLine(line);
      if (data === undefined) return;
      await publish(data);
      outcome.count++;
    } catch (error) {
      const failure = Object.assign(failureOf(error), { line: line.number });
      if (failure.line < (outcome.failure?.line ?? Infinity)) outcome.failure = failure;
    } finally {
      events--;
      bytes -= line.bytes.length;
      settled.notify();
    }
  };

  reading: for await (const lines of source.chunks()) {
    for (const line of lines) {
      while (events >= WINDOW.events || bytes >= WINDOW.bytes) await settled.wait();
      if (outcome.failure || signal?.aborted) break reading;
      outcome.lastLine = line.number;
      void send(line);
    }
    if (lines[0]) advance(lines[0].end);
  }
  while (events > 0) await settled.wait();
  return outcome;
}
