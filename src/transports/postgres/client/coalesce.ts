interface Waiting<Input, Result> {
  readonly input: Input;
  resolve(result: Result): void;
  reject(error: unknown): void;
}

/**
 * Serves together the calls of one turn of the event loop, and those that come while the last batch is being served.
 * Up to `parallel` batches are served at once, but only a full one goes beside another.
 */
export function coalesce<Input, Result>(
  serve: (inputs: Input[]) => Promise<readonly Result[]>,
  most = (): number => 256,
  parallel = 1,
): (input: Input) => Promise<Result> {
  const waiting: Waiting<Input, Result>[] = [];
  let serving = 0;
  let isPlanned = false;
  const plan = (): void => {
    if (isPlanned || serving >= parallel || waiting.length < (serving === 0 ? 1 : most())) return;
    isPlanned = true;
    setImmediate(flush);
  };
  const flush = async (): Promise<void> => {
    const requests = waiting.splice(0, most());
    isPlanned = false;
    if (requests.length === 0) return;
    serving++;
    plan();
    try {
      const results = await serve(requests.map(({ input }) => input));
      for (const [index, { resolve }] of requests.entries()) resolve(results[index] as Result);
    } catch (error) {
      // Those behind would only wait out the same fault, one batch after another.
      for (const { reject } of [...requests, ...waiting.splice(0)]) reject(error);
    }
    serving--;
    plan();
  };
  return (input) =>
    new Promise((resolve, reject) => {
      waiting.push({ input, resolve, reject });
      plan();
    });
}
