import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { call, explain, type Query, queryText, Refused } from "./client.ts";
import { Contact } from "./use-live.ts";

/** A question rests this many times as long as its answer took, so that one which reads every letter is rarely asked. */
const REST = 10;
const LONGEST_REST = 60_000;

export interface Answer<Value> {
  value?: Value;
  problem?: string;
  /** When it came, by the reader's clock. */
  at?: number;
}

interface Asking {
  /** A new one asks again at once. */
  round?: unknown;
  /** For what never changes. Only a failure is then asked again. */
  once?: boolean;
}

/** Asks again with each reading of the figures, and keeps the old answer on show meanwhile. */
export function useAnswer<Value>(api: string, query: Query, { round, once }: Asking = {}): Answer<Value> {
  const question = queryText(query);
  const { readAt } = useContext(Contact);
  const [answer, setAnswer] = useState<Answer<Value> & { question?: string }>({});
  const askIfDue = useRef(() => {});
  useEffect(() => {
    const left = new AbortController();
    let dueAt = 0;
    const show = (result: Answer<Value>, rest: number): void => {
      if (!left.signal.aborted) setAnswer({ ...result, question, at: Date.now() });
      dueAt = performance.now() + rest;
    };
    askIfDue.current = (): void => {
      const began = performance.now();
      if (began < dueAt) return;
      dueAt = Infinity;
      call<Value>(api, query, { signal: left.signal }).then(
        (value) => show({ value }, once ? Infinity : Math.min(LONGEST_REST, REST * (performance.now() - began))),
        (error: unknown) =>
          show({ problem: explain(error) }, error instanceof Refused && error.status === 400 ? Infinity : 0),
      );
    };
    return () => left.abort();
  }, [api, question, round]);
  useEffect(() => askIfDue.current(), [api, question, round, readAt]);
  return answer.question === question ? answer : {};
}
