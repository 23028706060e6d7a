import { LanebusError } from "../errors.ts";
import type { Awaitable } from "./async.ts";

export type Layer<Subject> = (subject: Subject, next: () => Promise<void>) => Awaitable<unknown>;

/** What `next()` returns. Unlike a plain promise, it knows whether anyone has awaited it. */
class Next extends Promise<void> {
  static override readonly [Symbol.species]: PromiseConstructor = Promise;
  awaited = false;

  // biome-ignore lint/suspicious/noThenProperty: it is a promise
  override then: Promise<void>["then"] = (onDone, onFailure) => {
    this.awaited = true;
    return super.then(onDone, onFailure);
  };
}

/**
 * Runs `core` inside the layers, the first outermost. A layer may catch an error from `next()`, but one that forgets
 * to await it can neither outrun it nor hide its failure.
 */
export async function runLayers<Subject>(
  layers: readonly Layer<Subject>[],
  subject: Subject,
  core: () => Awaitable<unknown>,
  depth = 0,
): Promise<void> {
  const layer = layers[depth];
  if (!layer) {
    await core();
    return;
  }
  let next: Next | undefined;
  let ended = false;
  const end = (): void => {
    ended = true;
  };
  try {
    await layer(subject, () => {
      if (next) throw new LanebusError("INVALID_STATE", "A middleware called next() twice. Call it once.");
      // As few promises as may be: under an AsyncLocalStorage, as with tracing, each one runs its hooks.
      next = new Next((resolve, reject) => {
        const inner = depth + 1 < layers.length ? runLayers(layers, subject, core, depth + 1) : core();
        Promise.resolve(inner).then(() => resolve(), reject);
      });
      Promise.prototype.then.call(next, end, end);
      return next;
    });
  } finally {
    if (next && !(ended && next.awaited)) await next;
  }
}
