interface Waiting<Input, Result> {
  readonly input: Input;
  resolve(result: Result): void;
  reject(error: unknown): void;
}

/** Serves together the calls of one turn of the event loop, and those that come while the last batch is being served. */
export function coalesce<Input, Result>(
  serve: (inputs: Input[]) => Promise<readonly Result[]>,
  most = (): number => 256,
): (input: Input) => Promise<Result> {
  const waiting: Waiting<Input, Result>[] = [];
  let busy = false;
  const flush = async (): Promise<void> => {
    const requests = waiting.splice(0, most());
    try {
      const results = await serve(requests.map(({ input }) => input));
      for (const [index, { resolve }] of requests.entries()) resolve(results[index] as Result);
    } catch (error) {
      // Those behind would only wait out the same fault, one batch after another.
      for (const { reject } of [...requests, ...waiting.splice(0)]) reject(error);
    }
    busy = waiting.length > 0;
    if (busy) setImmediate(flush);
  };
  return (input) =>
    new Promise((resolve, reject) => {
      waiting.push({ input, resolve, reject });
      if (!busy) setImmediate(flush);
      busy = true;
    });
}
