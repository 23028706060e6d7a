import { invalidOption } from "./options.ts";

export interface HeldOpen<Args> {
  /** What the callback was given. */
  readonly args: Args;
  /** Ends the callback, by throwing if there is an `error`. Settles as the call that ran it does. */
  end(error?: Error): Promise<void>;
}

/** Turns something that lasts as long as a callback, such as an ORM's transaction, into something to end later. */
export function holdOpen<Args extends unknown[]>(
  run: (callback: (...args: Args) => Promise<void>) => Promise<void>,
): Promise<HeldOpen<Args>> {
  return new Promise((opened, failed) => {
    let isOpen = false;
    const callback = (...args: Args): Promise<void> =>
      new Promise((resolve, reject) => {
        const end = (error?: Error): Promise<void> => {
          if (error) reject(error);
          else resolve();
          return ended;
        };
        isOpen = true;
        opened({ args, end });
      });
    const ended = run(callback);
    ended.then(
      () => isOpen || failed(invalidOption("The ORM's transaction ended without calling its callback.")),
      failed,
    );
  });
}
