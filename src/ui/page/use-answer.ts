import { useEffect, useRef, useState } from "preact/hooks";
import { call, explain, type Query, queryText } from "./client.ts";

export interface Answer<Value> {
  value?: Value;
  problem?: string;
}

/** A new `known` or `round` asks again, and keeps the old answer on show meanwhile. Only `known` goes to the server. */
export function useAnswer<Value>(api: string, query: Query, known?: string, round?: number): Answer<Value> {
  const question = queryText(query);
  const [answer, setAnswer] = useState<Answer<Value> & { question?: string; serial: number }>({ serial: 0 });
  const asked = useRef(0);
  useEffect(() => {
    const serial = ++asked.current;
    // An answer is shown even if it has been asked for again, or one that is slow to come might never be.
    const show = (result: Answer<Value>): void =>
      setAnswer((was) => (was.serial > serial ? was : { ...result, question, serial }));
    call<Value>(api, { ...query, known }, {}).then(
      (value) => show({ value }),
      (error: unknown) => show({ problem: explain(error) }),
    );
  }, [api, question, known, round]);
  return answer.question === question ? answer : {};
}
