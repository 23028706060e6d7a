import { type Client, type Handle, IN_FLIGHT, type Payload } from "./contender.ts";

const TEXT = "The quick brown fox jumps over the lazy dog. ".repeat(4).slice(0, 150);

export function payloadOf(key: string, version: number, index: number): Payload {
  return { key, version, index, text: TEXT };
}

/** The same pseudo-random keys on every run. */
export function* traffic(count: number, keys: number): Generator<Payload> {
  const versions = new Uint32Array(keys);
  for (let index = 0, seed = 1; index < count; index++) {
    seed = (seed * 48_271) % 2_147_483_647;
    yield payloadOf(`key-${seed % keys}`, ++versions[seed % keys], index);
  }
}

/**
 * Keeps `IN_FLIGHT` publishes unconfirmed. With `inKeyOrder`, a key's next event waits for its last, since some
 * libraries reorder concurrent calls.
 */
export async function publishAll(
  client: Pick<Client, "publish" | "publishMany">,
  payloads: Iterable<Payload>,
  inKeyOrder = false,
) {
  const source = payloads[Symbol.iterator]();
  if (client.publishMany) {
    let batch: Payload[] = [];
    for (let next = source.next(); !next.done; next = source.next()) {
      if (batch.push(next.value) < IN_FLIGHT) continue;
      await client.publishMany(batch);
      batch = [];
    }
    if (batch.length > 0) await client.publishMany(batch);
    return;
  }
  const lastOfKey = new Map<string, Promise<unknown>>();
  const inTurn = (payload: Payload) => {
    const published = (lastOfKey.get(payload.key) ?? Promise.resolve()).then(() => client.publish(payload));
    lastOfKey.set(payload.key, published);
    return published;
  };
  const worker = async () => {
    for (let next = source.next(); !next.done; next = source.next()) {
      await (inKeyOrder ? inTurn(next.value) : client.publish(next.value));
    }
  };
  await Promise.all(Array.from({ length: IN_FLIGHT }, worker));
}

/** Wraps a handler to check the run: `done` resolves when every event was handled, and rejects on disorder. */
export function checked(count: number, ordered: boolean, work?: Handle): { handle: Handle; done: Promise<void> } {
  const seen = new Uint8Array(count);
  const versions = new Map<string, number>();
  let missing = count;
  let settle: (error?: Error) => void;
  const done = new Promise<void>((resolve, reject) => {
    settle = (error) => (error ? reject(error) : resolve());
  });
  const record = ({ key, version, index }: Payload) => {
    if (seen[index]) return;
    seen[index] = 1;
    if (ordered) {
      const last = versions.get(key) ?? 0;
      if (version !== last + 1) settle(new Error(`${key} went from version ${last} to ${version}`));
      versions.set(key, version);
    }
    if (--missing === 0) settle();
  };
  const workAndRecord = async (payload: Payload) => {
    // Handlers of equal length end in the order that they start, so their ends alone would hide an overlap.
    const { key, version } = payload;
    if (ordered && version > (versions.get(key) ?? 0) + 1) settle(new Error(`${key} started version ${version} early`));
    await work?.(payload);
    record(payload);
  };
  return { handle: work ? workAndRecord : record, done };
}
