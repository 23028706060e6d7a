interface Request<Ask, Answer> {
  readonly ask: Ask;
  resolve(answer: Answer): void;
  reject(error: unknown): void;
}

/** Serves together the calls of one turn of the event loop, and those that come while the last batch is being served. */
export function coalesce<Ask, Answer>(
  serve: (asks: Ask[]) => Promise<readonly Answer[]>,
  most = (): number => 256,
): (ask: Ask) => Promise<Answer> {
  const waiting: Request<Ask, Answer>[] = [];
  let busy = false;
  const flush = async (): Promise<void> => {
    const requests = waiting.splice(0, most());
    try {
      const answers = await serve(requests.map(({ ask }) => ask));
      for (const [index, { resolve }] of requests.entries()) resolve(answers[index] as Answer);
    } catch (error) {
      // Those behind would only wait out the same fault, one batch after another.
      for (const { reject } of [...requests, ...waiting.splice(0)]) reject(error);
    }
    busy = waiting.length > 0;
    if (busy) setImmediate(flush);
  };
  return (ask) =>
    new Promise((resolve, reject) => {
      waiting.push({ ask, resolve, reject });
      if (!busy) setImmediate(flush);
      busy = true;
    });
}
