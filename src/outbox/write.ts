import type { OutboxTable, Reservation, Transaction } from "../port/store.ts";
import type { Published, Write } from "../publish/publisher.ts";
import { ignore } from "../support/async.ts";
import { newToken } from "../support/token.ts";

/**
 * Runs a publish whose bytes go into `tx`. Something always reaches `tx` before this returns: the event, or, if a schema
 * or middleware is still at work, a reservation. So events keep their call order, and no commit can leave one behind.
 */
export async function publishIn(
  table: Pick<OutboxTable, "write" | "reserve">,
  tx: Transaction,
  targets: readonly string[],
  publish: (write: Write) => Promise<Published>,
): Promise<Published> {
  let reserving: Promise<Reservation> | undefined;
  let handedOver = false;
  const published = publish(async ({ type, key, to, delay }, body) => {
    const draft = { type, key, to, delay, body, token: newToken() };
    handedOver = true;
    await (reserving ? (await reserving).fill(draft) : table.write(tx, targets, draft));
  });
  if (handedOver) return published;
  reserving = table.reserve(tx, targets);
  reserving.catch(ignore);
  try {
    return await published;
  } finally {
    if (!handedOver) await (await reserving).cancel();
  }
}
