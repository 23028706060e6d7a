import { LanebusError } from "../errors.ts";
import type { Publisher } from "../publish/publisher.ts";
import { endsWithin } from "../support/time.ts";
import type { BrokerClient } from "./broker-client.ts";
import type { LocalGroup } from "./group.ts";
import type { Parts } from "./status.ts";

// Together these stay within the five seconds that `stop` may take once its handlers' time is up.
const ABORTED_HANDLER_GRACE = 1000;
const FLUSH_TIME = 3000;
const CLOSE_TIME = 900;

interface Shutdown extends Parts {
  readonly publisher: Publisher;
  readonly timeout: number;
  /** Called once no handler is left that could publish. */
  refusePublishes(): void;
}

export async function shutDown({
  groups,
  brokers,
  publisher,
  storage,
  timeout,
  refusePublishes,
}: Shutdown): Promise<void> {
  const deadline = performance.now() + timeout;
  storage?.leaveOtherTransports();
  storage?.endUpkeep();
  const left = Promise.allSettled(groups.map((group) => group.stop()));
  if (groups.some(({ consumer }) => consumer?.running)) await finishHandlers(groups, timeout);
  refusePublishes();
  const flushed = publisher.queued().then(() => Promise.all(brokers.map(({ batcher }) => batcher.flushed())));
  await flush(Promise.all([left, flushed, storage?.stop()]), brokers, deadline);
  await endsWithin(CLOSE_TIME, Promise.allSettled([...brokers, storage].map((each) => each?.close())));
}

/** Publishes may use the time that the handlers left over, for as long as the broker goes on confirming them. */
async function flush(work: Promise<unknown>, brokers: readonly BrokerClient[], deadline: number): Promise<void> {
  for (let since = performance.now(); !(await endsWithin(FLUSH_TIME, work)); since = performance.now()) {
    if (performance.now() >= deadline || !brokers.some(({ batcher }) => batcher.progressAt > since)) return;
  }
}

async function finishHandlers(groups: readonly LocalGroup[], timeout: number): Promise<void> {
  const idle = Promise.all(groups.map(({ consumer }) => consumer?.idle()));
  if (await endsWithin(timeout, idle)) return;
  const reason = new LanebusError(
    "BUS_STOPPED",
    `The bus is stopping, and this handler did not finish in ${timeout} ms. Its event will be delivered again.`,
  );
  for (const { consumer } of groups) consumer?.interrupt(reason, Infinity);
  await endsWithin(ABORTED_HANDLER_GRACE, idle);
  for (const { consumer } of groups) consumer?.interrupt(reason, 0);
}
