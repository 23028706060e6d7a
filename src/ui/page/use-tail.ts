import { useEffect, useRef, useState } from "preact/hooks";
import type { EventView, TailBatch } from "../protocol.ts";
import { explain, pause, Refused, request } from "./client.ts";

export const KEPT = 200;
const RETRY_TIME = 2000;

export interface TailedEvent {
  serial: number;
  event: EventView;
}

export interface Tail {
  /** Newest first. */
  events: TailedEvent[];
  seen: number;
  skipped: number;
  /** When it last came back from a break in which it missed events, in ISO 8601. */
  gapEndedAt: string | undefined;
  listening: boolean;
  problem: string | undefined;
}

const NOTHING = { events: [], seen: 0, skipped: 0, gapEndedAt: undefined };

const otherTabs = new BroadcastChannel("lanebus-tail");

async function* batchesOf(response: Response): AsyncGenerator<TailBatch> {
  const reader = (response.body as NonNullable<Response["body"]>).pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) yield JSON.parse(line);
  }
}

function withBatch(tail: Tail, { events, skipped, gap }: TailBatch): Tail {
  const added = events.map((event, index) => ({ serial: tail.seen + index, event })).reverse();
  return {
    events: [...added, ...tail.events].slice(0, KEPT),
    seen: tail.seen + events.length + skipped,
    skipped: tail.skipped + skipped,
    gapEndedAt: gap ? new Date().toISOString() : tail.gapEndedAt,
    listening: true,
    problem: undefined,
  };
}

/** A hidden tab gives way when another starts a tail, or six of them would use up the browser's connections. */
function useIsSuperseded(): boolean {
  const [superseded, setSuperseded] = useState(false);
  useEffect(() => {
    const left = new AbortController();
    otherTabs.addEventListener("message", () => setSuperseded(document.hidden), { signal: left.signal });
    document.addEventListener("visibilitychange", () => setSuperseded(false), { signal: left.signal });
    return () => left.abort();
  }, []);
  return superseded;
}

/** A new pattern needs a new component, which a batch of the old one that is on its way cannot reach. */
export function useTail(pattern: string, paused: boolean): [Tail, clear: () => void] {
  const [tail, setTail] = useState<Tail>({ ...NOTHING, listening: false, problem: undefined });
  const clear = (): void => setTail((was) => ({ ...was, ...NOTHING }));
  const idle = useIsSuperseded() || paused;
  // Outlasts giving way to another tab, which unlike a pause is not the user's doing.
  const hasListened = useRef(false);
  if (paused) hasListened.current = false;
  useEffect(() => {
    const stop = new AbortController();
    const { signal } = stop;
    const note = (problem?: string): void => setTail((was) => ({ ...was, listening: false, problem }));
    const follow = async (): Promise<void> => {
      otherTabs.postMessage("started");
      while (!signal.aborted) {
        try {
          const response = await request("tail", { pattern }, { signal });
          // The page's own way to the server can break too.
          let missed = hasListened.current;
          for await (const batch of batchesOf(response)) {
            if (signal.aborted) return;
            const gap = batch.gap || missed;
            setTail((was) => withBatch(was, { ...batch, gap }));
            missed = false;
            hasListened.current = true;
          }
          note();
        } catch (error) {
          if (signal.aborted) return;
          note(explain(error));
          if (error instanceof Refused && [400, 501].includes(error.status)) return;
        }
        await pause(RETRY_TIME);
      }
    };
    note();
    if (!idle) void follow();
    return () => stop.abort();
  }, [pattern, idle]);
  return [tail, clear];
}
