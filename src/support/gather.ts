import { inEmptyContext } from "./async-context.ts";
import { Fifo } from "./fifo.ts";

const MOST_CALLS = 500;
const MOST_BYTES = 4 * 1024 * 1024;

interface Call<Input, Result> {
  readonly input: Input;
  resolve(result: Result): void;
  reject(error: unknown): void;
}

/**
 * Serves calls in batches, one batch at a time and in call order. A lone call waits for no timer: a batch is whatever
 * came while the last was being served.
 */
export function gather<Input, Result>(
  serve: (inputs: Input[]) => Promise<readonly Result[]>,
  bytesOf: (input: Input) => number = () => 0,
): (input: Input) => Promise<Result> {
  const waiting = new Fifo<Call<Input, Result>>();
  let isServing = false;

  const nextBatch = (): Call<Input, Result>[] => {
    const calls: Call<Input, Result>[] = [];
    for (let bytes = 0; calls.length < MOST_CALLS && bytes < MOST_BYTES; ) {
      const call = waiting.shift();
      if (!call) break;
      calls.push(call);
      bytes += bytesOf(call.input);
    }
    return calls;
  };

  const serveAll = async (): Promise<void> => {
    for (let calls = nextBatch(); calls.length > 0; calls = nextBatch()) {
      try {
        const results = await serve(calls.map(({ input }) => input));
        for (const [index, { resolve }] of calls.entries()) resolve(results[index] as Result);
      } catch (error) {
        // Those behind would only wait out the same fault, one batch after another.
        for (; calls.length > 0; calls = nextBatch()) for (const { reject } of calls) reject(error);
      }
    }
    isServing = false;
  };

  return (input) =>
    new Promise((resolve, reject) => {
      waiting.push({ input, resolve, reject });
      if (!isServing) inEmptyContext(() => void Promise.resolve().then(serveAll));
      isServing = true;
    });
}
