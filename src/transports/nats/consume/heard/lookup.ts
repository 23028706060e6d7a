import { getMessage } from "../../storage/streams.ts";
import type { StreamView } from "../ephemeral.ts";

/**
 * The position of the first message past `after` that matches, or `Infinity`. The stream's leader answers, so unlike a
 * consumer's silence this holds even while a replica lags.
 */
export async function nextPosition(view: StreamView, base: number, after: number): Promise<number> {
  const lookup = { seq: Math.max(0, after - base) + 1, next_by_subj: view.filter };
  return base + ((await getMessage(view.session, view.stream, lookup))?.seq ?? Infinity);
}
