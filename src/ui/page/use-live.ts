import { type Context, createContext } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { State } from "../protocol.ts";
import { call, explain } from "./client.ts";
import { type History, type Sample, withBreak, withSnapshot } from "./history.ts";

const INTERVAL = 2000;
const HIDDEN_INTERVAL = 15_000;
const TIMEOUT = 10_000;

export interface Live {
  /** The last that could be read. */
  state: State | undefined;
  history: History;
  problem: string | undefined;
}

/** When the figures were last read, and why they cannot be now. */
export const Contact: Context<{ readAt?: number | undefined; problem?: string | undefined }> = createContext({});

/** What every view is given. */
export interface ViewProps {
  state: State;
  samples: readonly Sample[];
  /** The figures could not be read just now. */
  disconnected: boolean;
  params: Record<string, string | undefined>;
  refresh(): void;
}

/** It polls, because a browser gives all of a host's tabs only six connections between them. */
export function useLive(): [Live, refresh: () => void] {
  const [live, setLive] = useState<Live>({ state: undefined, history: { samples: [] }, problem: undefined });
  const refresh = useRef(() => {});
  useEffect(() => {
    let timer: number | undefined;
    let asked = 0;
    const poll = async (): Promise<void> => {
      clearTimeout(timer);
      const serial = ++asked;
      const update = await call<State>("state", {}, { signal: AbortSignal.timeout(TIMEOUT) }).then(
        (state) => (was: Live) => ({ state, history: withSnapshot(was.history, state), problem: undefined }),
        (error: unknown) => (was: Live) => ({ ...was, history: withBreak(was.history), problem: explain(error) }),
      );
      if (serial !== asked) return;
      setLive(update);
      timer = window.setTimeout(poll, document.hidden ? HIDDEN_INTERVAL : INTERVAL);
    };
    refresh.current = poll;
    document.addEventListener("visibilitychange", () => document.hidden || poll());
    void poll();
  }, []);
  return [live, () => refresh.current()];
}
