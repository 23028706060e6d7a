import { LanebusError } from "../index.ts";
import { ignore } from "../support/async.ts";

export type Call = (data: unknown, ctx: { readonly tx?: unknown }) => Promise<unknown>;

type Method = (...args: unknown[]) => unknown;

/** By the context of each call that is under way. */
const runsByContext = new WeakMap<object, Promise<unknown>[]>();

/**
 * An interceptor can answer before the method ends, swallow its error, or run it again. None of that may let the key's
 * next event start beside it, or an inbox commit the work of a run that threw.
 */
export function supervise(
  method: Method,
  settle: (result: unknown) => Promise<unknown>,
  enhance: (method: Method) => Call,
): Call {
  function watched(this: unknown, ...args: unknown[]): Promise<unknown> {
    const runs = runsByContext.get(args[1] as object);
    if (!runs) throw new LanebusError("INVALID_STATE", "An interceptor ended the attempt before its handler began.");
    const run = (async () => settle(await method.apply(this, args)))();
    runs.push(run);
    return run;
  }
  // Enhancers read the method's name and metadata from it.
  Reflect.deleteProperty(watched, "name");
  const call = enhance(Object.setPrototypeOf(watched, method));

  return async (data, ctx) => {
    const runs: Promise<unknown>[] = [];
    runsByContext.set(ctx, runs);
    try {
      await call(data, ctx);
    } finally {
      runsByContext.delete(ctx);
      for (const run of runs) await run.catch(ignore);
    }
    if (ctx.tx !== undefined) await Promise.all(runs);
  };
}
