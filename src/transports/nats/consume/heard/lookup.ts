import { firstAfter, getMessage } from "../../storage/streams.ts";
import type { StreamView } from "../ephemeral.ts";

/**
 * The position of the first message past `after` that matches, or `Infinity`. The stream's leader answers, so unlike a
 * consumer's silence this holds even while a replica lags.
 */
export async function nextPosition(view: StreamView, base: number, after: number): Promise<number> {
  const lookup = firstAfter(after, base, view.filter);
  return base + ((await getMessage(view.session, view.stream, lookup))?.seq ?? Infinity);
}
